// 144 bytes for 256 weights: two factors, 12 bytes of scales and minima, 128 bytes of nibbles.
const uint ROW_BYTES = COLUMNS / 256 * 144;
const uint CENTRE = 0;
#include "include/k_quants.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 144;
    const uvec4 head = load_16_bytes(matrix, at, 16);
    const uvec4 nibbles = load_16_bytes(matrix, at + 16 + unit % 8 * 16, 16);
    return with_scales_and_minima(head, unit, low_nibbles(nibbles), high_nibbles(nibbles));
}
