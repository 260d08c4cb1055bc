// 98 bytes for 256 weights: a factor, 64 indices, and for each unit a word of four times 7 signs and
// a scale. A word of the table is a point of 4 magnitudes.
const uint ROW_BYTES = COLUMNS / 256 * 98;
#include "include/signs.glsl"
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 98, group = unit % 8;
    const uvec2 indices = load_8_bytes(matrix, at + 2 + 8 * group, 2);
    const uint word = load_word(matrix, at + 66 + 4 * group, 2);
    const vec2 scale = vec2(load_half(matrix, at) * (0.5 * float(word >> 28) + 0.25));
    return signed_unit(look_up(bytes_of(indices.x)), look_up(bytes_of(indices.y)), packed_even_signs(word), scale);
}
