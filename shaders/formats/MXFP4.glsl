// 17 bytes: an exponent, and 16 bytes of 4-bit floats whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 17;
#include "include/fp4.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit * 17, exponent = load_byte(matrix, at);
    const uvec4 nibbles = load_16_bytes(matrix, at + 1, 1);
    const vec2 scale = vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23));
    return Unit(uvec4[](doubled_floats(nibbles), doubled_floats(nibbles >> 4)), scale, -float(CENTRE) * scale);
}
