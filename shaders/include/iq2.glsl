// What the IQ2 formats share. A word of the table is a point of 8 magnitudes.
#include "include/signs.glsl"
#include "include/whole_units.glsl"

uvec4 magnitudes(uvec2 points) {
    return points.xxyy >> uvec4(0, 2, 0, 2) & 0x33333333u | 0x08080808u;
}

Unit iq2_unit(uvec4 indices, uint signs, float factor, uvec2 scales) {
    const uvec4 points = look_up(indices);
    return signed_unit(magnitudes(points.xy), magnitudes(points.zw), signs, factor * (0.25 * vec2(scales) + 0.125));
}
