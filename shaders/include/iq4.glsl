// What the IQ4 formats share. A word of the table is one level, as a signed byte.
const bool SIGNED_QUANTS = true;
const uint CENTRE = 0;
#include "include/whole_units.glsl"

uvec4 levels(uvec4 nibbles) {
    uvec4 bytes = uvec4(0);
    UNROLLED(i, 4) bytes |= look_up(nibbles >> 8 * i & 15u) << 8 * i;
    return bytes;
}

Unit iq4_unit(uvec4 nibbles, float scale) {
    return Unit(uvec4[](levels(nibbles), levels(nibbles >> 4)), vec2(scale), vec2(0.0));
}
