// 50 bytes for 256 weights: a factor, 32 indices, and for each unit a short: the upper 3 bits of its
// indices, a 3-bit scale, and whether its levels move up or down by an eighth.
const uint ROW_BYTES = COLUMNS / 256 * 50;
const uint CENTRE = 0;
#include "include/iq1.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 50, group = unit % 8;
    const uint rest = load_short(matrix, at + 34 + 2 * group);
    const uvec4 upper = uvec4(rest << 8) >> uvec4(0, 3, 6, 9) & 0x700u;
    const uvec4 indices = bytes_of(load_word(matrix, at + 2 + 4 * group, 2)) | upper;
    const vec2 scale = vec2(load_half(matrix, at) * float(rest >> 11 & 14 | 1));
    return Unit(ternary_levels(indices), scale, scale * (rest < 0x8000 ? -0.875 : -1.125));
}
