// 18 bytes for 64 weights: a scale, and bit pairs in order.
const uint ROW_BYTES = COLUMNS / 64 * 18;
const uint CENTRE = 1;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

// Moves each of 16 bit pairs to the bottom of a byte of its own.
uvec4 spread_pairs(uint pairs) {
    const uvec4 bytes = bytes_of(pairs);
    const uvec4 nibbles = bytes | bytes << 12;
    return (nibbles | nibbles << 6) & 0x03030303u;
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 2 * 18;
    const uvec2 pairs = load_8_bytes(matrix, at + 2 + unit % 2 * 8, 2);
    const vec2 scale = vec2(load_half(matrix, at));
    return Unit(uvec4[](spread_pairs(pairs.x), spread_pairs(pairs.y)), scale, -scale);
}
