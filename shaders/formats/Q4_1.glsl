// 20 bytes: a scale, a minimum, and 16 bytes whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 20;
const uint CENTRE = 0;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit * 20;
    const vec2 factors = unpack_scales(load_word(matrix, at, 4));
    const uvec4 nibbles = load_16_bytes(matrix, at + 4, 4);
    return Unit(uvec4[](low_nibbles(nibbles), high_nibbles(nibbles)), factors.xx, factors.yy);
}
