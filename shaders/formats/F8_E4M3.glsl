const uint WEIGHT_BYTES = 1;
#include "include/floats.glsl"
#include "include/fp8.glsl"

vec4 unit_weights(Unit unit, uint run, uint quad) {
    const uvec4 bytes = uvec4(unit.words[run][quad]) >> uvec4(0, 8, 16, 24);
    const uvec4 magnitudes = floatBitsToUint(e4m3_magnitudes(bytes));
    const bvec4 is_nan = equal(bytes & 127u, uvec4(127));
    return uintBitsToFloat(mix(magnitudes, uvec4(0x7fc00000u), is_nan) | bytes << 24 & 0x80000000u);
}
