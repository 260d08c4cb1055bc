// 18 bytes: a scale, and 16 bytes whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 18;
const uint CENTRE = 8;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    uint words[8];
    const float scale = load_scaled_block(matrix, row_at + unit * 18, 4, words);
    const uvec4 nibbles = uvec4(words[0], words[1], words[2], words[3]);
    return Unit(uvec4[](low_nibbles(nibbles), high_nibbles(nibbles)), vec2(scale), vec2(-float(CENTRE) * scale));
}
