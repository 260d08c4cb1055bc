const uint WEIGHT_BYTES = 2;
#include "include/floats.glsl"

vec4 unit_weights(Unit unit, uint run, uint quad) {
    return unpack_brain_floats(quad_of_shorts(unit, run, quad));
}
