// What Q2_K to Q5_K and TQ2_0 share. A unit's runs come from the same 16 bytes, and lie 32 columns apart.
const bool SIGNED_QUANTS = false;

uint run_column(uint unit, uint run) {
    return unit / 2 * 64 + unit % 2 * 16 + run * 32;
}

// The runs' bits are the lowest two of each byte.
uvec4 load_single_bits(uint matrix, uint at, uint unit, uint known) {
    return load_16_bytes(matrix, at + unit % 2 * 16, known) >> (unit & 6);
}

// The runs' bit pairs are the lowest two of each byte.
uvec4 load_bit_pairs(uint matrix, uint at, uint unit, uint known) {
    return load_16_bytes(matrix, at + unit / 4 % 2 * 32 + unit % 2 * 16, known) >> (unit & 2) * 2;
}

// `head` is two factors and 12 bytes of scales and minima.
Unit with_scales_and_minima(uvec4 head, uint unit, uvec4 first, uvec4 second) {
    // The 6-bit scales (x) and minima (y) of four groups, a byte each.
    const uvec2 early = head.yz & 0x3f3f3f3fu;
    const uvec2 late = uvec2(head.w, head.w >> 4) & 0x0f0f0f0fu | head.yz >> 2 & 0x30303030u;
    const uvec2 ours = (unit % 8 < 4 ? early : late) >> unit / 2 % 2 * 16;

    const vec2 factors = unpack_scales(head.x);
    const vec2 scale = factors.x * vec2(ours.x & 255u, ours.x >> 8 & 255u);
    const vec2 offset = -factors.y * vec2(ours.y & 255u, ours.y >> 8 & 255u);
    return Unit(uvec4[](first, second), scale, offset);
}
