// 22 bytes: a scale, 32 fifth bits, and 16 bytes whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 22;
const uint CENTRE = 16;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    uint words[8];
    const float scale = load_scaled_block(matrix, row_at + unit * 22, 5, words);
    const uvec4 nibbles = uvec4(words[1], words[2], words[3], words[4]);
    const uvec4 first = low_nibbles(nibbles) | spread_bits(words[0]) << 4;
    const uvec4 second = high_nibbles(nibbles) | spread_bits(words[0] >> 16) << 4;
    return Unit(uvec4[](first, second), vec2(scale), vec2(-float(CENTRE) * scale));
}
