// 24 bytes: a scale, a minimum, 32 fifth bits, and 16 bytes whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 24;
const uint CENTRE = 0;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit * 24;
    const uvec2 head = load_8_bytes(matrix, at, 8);
    const uvec4 nibbles = load_16_bytes(matrix, at + 8, 8);
    const uvec4 first = low_nibbles(nibbles) | spread_bits(head.y) << 4;
    const uvec4 second = high_nibbles(nibbles) | spread_bits(head.y >> 16) << 4;
    const vec2 factors = unpack_scales(head.x);
    return Unit(uvec4[](first, second), factors.xx, factors.yy);
}
