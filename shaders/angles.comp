// The cosine and sine of each rotary angle of each token.
#version 450
#include "include/common.glsl"
#include "include/vector.glsl"

PARAMETERS(uint tokens; uint pairs; float magnitude;);
INPUT(0, float, turns_per_position);
STEP_INPUT(2);
OUTPUT(0, vec2, results);
#include "include/step.glsl"

void main() {
    const uint token = THREAD_INDEX / p.pairs, pair = THREAD_INDEX % p.pairs;
    if (token >= p.tokens) return;
    float frequency = turns_per_position[pair];
    if (VECTOR_FORMAT != NO_VECTOR) frequency /= vector_entry(0, pair);
    // Vulkan promises an accurate sine only from -pi to pi, so whole turns are taken out first.
    const float turns = float(position_of(token)) * frequency;
    const float angle = (turns - roundEven(turns)) * 6.283185307179586;
    results[THREAD_INDEX] = p.magnitude * vec2(cos(angle), sin(angle));
}
