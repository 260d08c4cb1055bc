// The magnitudes of 8-bit floats with 4 bits of exponent, from their lower 7 bits. The code for NaN gives 480.
// The subnormal ones are converted as integers, since a driver may flush subnormal floats to zero.
vec4 e4m3_magnitudes(uvec4 bytes) {
    const uvec4 codes = bytes & 127u;
    const vec4 normal = uintBitsToFloat((codes << 20) + (127u - 7u << 23));
    return mix(normal, vec4(codes) * exp2(-9.0), lessThan(codes, uvec4(8)));
}
