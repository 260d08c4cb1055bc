// 110 bytes for 256 weights: 32 bytes of third bits, 64 of bit pairs, the low nibbles and the upper
// bit pairs of 16 scales, a factor.
const uint ROW_BYTES = COLUMNS / 256 * 110;
const uint CENTRE = 4;
#include "include/k_quants.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 110;
    const uvec4 thirds = load_single_bits(matrix, at, unit, 2), pairs = load_bit_pairs(matrix, at + 32, unit, 2);
    const uvec4 first = pairs & 0x03030303u | thirds << 2 & 0x04040404u;
    const uvec4 second = pairs >> 2 & 0x03030303u | thirds << 1 & 0x04040404u;

    const uint low = load_word(matrix, at + 96 + (unit & 2) * 2, 2) >> (unit & 4);
    const uint high = load_word(matrix, at + 104, 2) >> (unit & 6);
    const uint scales = (low & 0x0f0f0f0fu | high << 4 & 0x30303030u) >> unit % 2 * 8;
    const vec2 scale = load_half(matrix, at + 108) * (vec2(bytes_of(scales).xz) - 32.0);
    return Unit(uvec4[](first, second), scale, -float(CENTRE) * scale);
}
