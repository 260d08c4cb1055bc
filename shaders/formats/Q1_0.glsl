// 18 bytes for 128 weights: a scale, and a bit each that is set for plus. The quants are 0 and 2.
const uint ROW_BYTES = COLUMNS / 128 * 18;
const uint CENTRE = 1;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 4 * 18;
    const uint bits = load_word(matrix, at + 2 + unit % 4 * 4, 2);
    const vec2 scale = vec2(load_half(matrix, at));
    return Unit(uvec4[](spread_bits(bits) << 1, spread_bits(bits >> 16) << 1), scale, -scale);
}
