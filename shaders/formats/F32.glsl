const uint WEIGHT_BYTES = 4;
#include "include/floats.glsl"

vec4 unit_weights(Unit unit, uint run, uint quad) {
    return uintBitsToFloat(unit.words[run * 4 + quad]);
}
