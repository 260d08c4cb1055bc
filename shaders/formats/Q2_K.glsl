// 84 bytes for 256 weights: 16 bytes of a 4-bit scale and minimum, 64 of bit pairs, two factors.
const uint ROW_BYTES = COLUMNS / 256 * 84;
const uint CENTRE = 0;
#include "include/k_quants.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 84;
    const uvec4 pairs = load_bit_pairs(matrix, at + 16, unit, 4);
    const uvec2 groups = uvec2(load_word(matrix, at + unit / 2 % 4 * 4, 4) >> unit % 2 * 8) >> uvec2(0, 16);
    const vec2 factors = unpack_scales(load_word(matrix, at + 80, 4));
    const vec2 scale = factors.x * vec2(groups & 15u), offset = -factors.y * vec2(groups >> 4 & 15u);
    return Unit(uvec4[](pairs & 0x03030303u, pairs >> 2 & 0x03030303u), scale, offset);
}
