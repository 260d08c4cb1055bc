// What the formats of 4-bit floats share.
#include "include/signs.glsl"
#include "include/whole_units.glsl"

// Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8, 12: the code, plus its excess over 4, plus 2 for a 7.
uvec4 doubled_floats(uvec4 nibbles) {
    const uvec4 fours = nibbles & 0x04040404u, excess = nibbles & fours - (fours >> 2);
    return with_signs((nibbles & 0x07070707u) + excess + (excess & excess << 1), nibbles >> 3 & 0x01010101u);
}
