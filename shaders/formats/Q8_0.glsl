// 34 bytes: a scale, and 32 signed bytes.
const uint ROW_BYTES = COLUMNS / 32 * 34;
const uint CENTRE = 0;
const bool SIGNED_QUANTS = true;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    uint w[8];
    const float scale = load_scaled_block(matrix, row_at + unit * 34, 8, w);
    return Unit(uvec4[](uvec4(w[0], w[1], w[2], w[3]), uvec4(w[4], w[5], w[6], w[7])), vec2(scale), vec2(0.0));
}
