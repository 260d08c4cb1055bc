// What the rounds of top-k selection share. A candidate is a value and its index, both as the bits
// of floats.
#include "include/order.glsl"

const uint FIRST_ROUND = 0, LATER_ROUND = 1;

PARAMETERS(uint tokens; uint candidates; uint block; uint best; uint survivors;);
INPUT(0, uint, logits);
INPUT(0, uvec2, earlier);
OUTPUT(0, uvec2, results);

uvec2 candidate(uint token, uint index) {
    const uint at = token * p.candidates + index;
    return OPERATION == FIRST_ROUND ? uvec2(logits[at], floatBitsToUint(float(index))) : earlier[at];
}
