// 82 bytes for 256 weights: a factor, 32 indices, 256 signs, the indices' upper bit pairs, 16 scales
// of 4 bits.
const uint ROW_BYTES = COLUMNS / 256 * 82;
#include "include/iq2.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 82, group = unit % 8;
    const uvec4 upper = uvec4(load_byte(matrix, at + 66 + group)) << uvec4(8, 6, 4, 2) & 0x300u;
    const uvec4 indices = bytes_of(load_word(matrix, at + 2 + 4 * group, 2)) | upper;
    const uint signs = load_word(matrix, at + 34 + 4 * group, 2), scales = load_byte(matrix, at + 74 + group);
    return iq2_unit(indices, signs, load_half(matrix, at), uvec2(scales & 15, scales >> 4));
}
