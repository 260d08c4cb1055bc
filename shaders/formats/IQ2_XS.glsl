// 74 bytes for 256 weights: a factor, 32 shorts of a 9-bit index and 7 signs, 16 scales of 4 bits.
const uint ROW_BYTES = COLUMNS / 256 * 74;
#include "include/iq2.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 74, group = unit % 8;
    const uvec2 shorts = load_8_bytes(matrix, at + 2 + 8 * group, 2);
    const uvec2 sevens = shorts >> 9 & 0x7fu | shorts >> 17 & 0x7f00u;
    const uvec4 indices = shorts.xxyy >> uvec4(0, 16, 0, 16) & 511u;
    const uint signs = even_signs(sevens.x | sevens.y << 16), scales = load_byte(matrix, at + 66 + group);
    return iq2_unit(indices, signs, load_half(matrix, at), uvec2(scales & 15, scales >> 4));
}
