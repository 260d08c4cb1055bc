const uint WEIGHT_BYTES = 2;
#include "include/floats.glsl"

vec4 unit_weights(Unit unit, uint run, uint quad) {
    return unpack_halves(quad_of_shorts(unit, run, quad));
}
