// 210 bytes for 256 weights: 128 bytes of low nibbles, 64 of upper bit pairs, 16 signed scales, a
// factor. A unit is 16 bytes of nibbles. Its high nibbles lie 64 columns after its low ones.
const uint ROW_BYTES = COLUMNS / 256 * 210;
const uint CENTRE = 32;
const bool SIGNED_QUANTS = false;

uint run_column(uint unit, uint run) {
    return unit / 4 * 128 + unit % 4 * 16 + run * 64;
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 210, side = unit / 4 % 2;
    const uvec4 nibbles = load_16_bytes(matrix, at + unit % 8 * 16, 2);
    const uvec4 upper = load_16_bytes(matrix, at + 128 + side * 32 + unit % 2 * 16, 2) >> (unit & 2);
    const uvec4 first = low_nibbles(nibbles) | upper << 4 & 0x30303030u;
    const uvec4 second = high_nibbles(nibbles) | upper & 0x30303030u;

    const uint scales_at = at + 192 + side * 8 + unit % 4;
    const ivec2 scales = ivec2(load_byte(matrix, scales_at), load_byte(matrix, scales_at + 4)) << 24 >> 24;
    const vec2 scale = load_half(matrix, at + 208) * vec2(scales);
    return Unit(uvec4[](first, second), scale, -float(CENTRE) * scale);
}
