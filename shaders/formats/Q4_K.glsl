// 144 bytes for 256 weights: two factors, 12 bytes of scales and minima, 128 bytes of nibbles.
// A unit is 16 of those bytes. Its high nibbles lie 32 columns after its low ones.
const uint ROW_BYTES = COLUMNS / 256 * 144;
const bool SIGNED_QUANTS = false;

uint run_column(uint unit, uint run) {
    return unit / 2 * 64 + unit % 2 * 16 + run * 32;
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 144;
    const uvec4 head = load_16_bytes(matrix, at, 16);
    const uvec4 nibbles = load_16_bytes(matrix, at + 16 + unit % 8 * 16, 16);

    // The 6-bit scales (x) and minima (y) of four groups, a byte each.
    const uvec2 early = head.yz & 0x3f3f3f3fu;
    const uvec2 late = uvec2(head.w, head.w >> 4) & 0x0f0f0f0fu | head.yz >> 2 & 0x30303030u;
    const uvec2 ours = (unit % 8 < 4 ? early : late) >> unit / 2 % 2 * 16;

    const vec2 factors = unpackHalf2x16(head.x);
    const vec2 scale = factors.x * vec2(ours.x & 255u, ours.x >> 8 & 255u);
    const vec2 offset = -factors.y * vec2(ours.y & 255u, ours.y >> 8 & 255u);
    return Unit(uvec4[](low_nibbles(nibbles), high_nibbles(nibbles)), scale, offset);
}
