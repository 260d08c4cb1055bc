// What the IQ1 formats share. A word of the table is two points of 8 levels: 0, 1 and 2 stand for
// -1, 0 and 1.
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

uvec4[2] ternary_levels(uvec4 indices) {
    const uvec4 points = look_up(indices / 2) >> indices % 2 * 4;
    return uvec4[](points.xxyy >> uvec4(0, 2, 0, 2) & 0x03030303u, points.zzww >> uvec4(0, 2, 0, 2) & 0x03030303u);
}
