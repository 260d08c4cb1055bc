// 66 bytes for 256 weights: a factor, and for each unit 4 indices and a word of four times 7 signs
// and a scale.
const uint ROW_BYTES = COLUMNS / 256 * 66;
#include "include/iq2.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 66;
    const uvec2 words = load_8_bytes(matrix, at + 2 + unit % 8 * 8, 2);
    return iq2_unit(bytes_of(words.x), packed_even_signs(words.y), load_half(matrix, at), words.yy >> 28);
}
