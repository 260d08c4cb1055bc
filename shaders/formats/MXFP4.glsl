// 17 bytes: an exponent, and 16 bytes of 4-bit floats whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 17;
#include "include/signs.glsl"
#include "include/whole_units.glsl"

// Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8, 12: the code, plus its excess over 4, plus 2 for a 7.
uvec4 doubled_floats(uvec4 nibbles) {
    const uvec4 fours = nibbles & 0x04040404u, excess = nibbles & fours - (fours >> 2);
    return with_signs((nibbles & 0x07070707u) + excess + (excess & excess << 1), nibbles >> 3 & 0x01010101u);
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit * 17, exponent = load_byte(matrix, at);
    const uvec4 nibbles = load_16_bytes(matrix, at + 1, 1);
    const vec2 scale = vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23));
    return Unit(uvec4[](doubled_floats(nibbles), doubled_floats(nibbles >> 4)), scale, -float(CENTRE) * scale);
}
