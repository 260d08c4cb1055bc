// RoPE on its own, where no product precedes it.
#version 450
#include "include/common.glsl"
#include "include/rope.glsl"

PARAMETERS(uint tokens; uint width;);
INPUT(0, float, x);
OUTPUT(0, vec2, results);

void main() {
    const uint token = THREAD_INDEX / (p.width / 2), pair = THREAD_INDEX % (p.width / 2);
    if (token >= p.tokens) return;
    const uint first = token * p.width;
    const vec2 both = vec2(x[first + rotary_column(pair, 0)], x[first + rotary_column(pair, 1)]);
    results[THREAD_INDEX] = rotate(both, pair, token);
}
