// 176 bytes for 256 weights: as Q4_K, with 32 bytes of fifth bits before the nibbles.
const uint ROW_BYTES = COLUMNS / 256 * 176;
const uint CENTRE = 0;
#include "include/k_quants.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 176;
    const uvec4 head = load_16_bytes(matrix, at, 16);
    const uvec4 fifths = load_single_bits(matrix, at + 16, unit, 16);
    const uvec4 nibbles = load_16_bytes(matrix, at + 48 + unit % 8 * 16, 16);
    const uvec4 first = low_nibbles(nibbles) | fifths << 4 & 0x10101010u;
    const uvec4 second = high_nibbles(nibbles) | fifths << 3 & 0x10101010u;
    return with_scales_and_minima(head, unit, first, second);
}
