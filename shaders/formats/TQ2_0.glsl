// 66 bytes for 256 weights: 64 bytes of bit pairs that lie as in Q2_K, and a scale.
const uint ROW_BYTES = COLUMNS / 256 * 66;
const uint CENTRE = 1;
#include "include/k_quants.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 66;
    const uvec4 pairs = load_bit_pairs(matrix, at, unit, 2);
    const vec2 scale = vec2(load_half(matrix, at + 64));
    return Unit(uvec4[](pairs & 0x03030303u, pairs >> 2 & 0x03030303u), scale, -scale);
}
