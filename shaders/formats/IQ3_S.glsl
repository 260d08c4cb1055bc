// 110 bytes for 256 weights: a factor, 64 indices, their ninth bits, 256 signs, 8 scales of 4 bits.
// A word of the table is a point of 4 magnitudes.
const uint ROW_BYTES = COLUMNS / 256 * 110;
#include "include/signs.glsl"
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 110, group = unit % 8;
    const uvec2 indices = load_8_bytes(matrix, at + 2 + 8 * group, 2);
    const uvec4 ninths = uvec4(load_byte(matrix, at + 66 + group));
    const uvec4 first = look_up(bytes_of(indices.x) | ninths << uvec4(8, 7, 6, 5) & 256u);
    const uvec4 second = look_up(bytes_of(indices.y) | ninths << uvec4(4, 3, 2, 1) & 256u);
    const uint signs = load_word(matrix, at + 74 + 4 * group, 2);
    const uint scale = load_byte(matrix, at + 106 + group / 2) >> group % 2 * 4 & 15;
    return signed_unit(first, second, signs, vec2(load_half(matrix, at) * float(2 * scale + 1)));
}
