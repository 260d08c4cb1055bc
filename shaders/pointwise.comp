// A sum or a gated activation on its own, where no product precedes it.
#version 450
#include "include/common.glsl"

const uint ADD = 0, GATE = 1;

PARAMETERS(uint count;);
INPUT(0, float, a);
INPUT(1, float, b);
OUTPUT(0, float, results);

void main() {
    const uint i = THREAD_INDEX;
    if (i < p.count) results[i] = OPERATION == GATE ? gated(a[i], b[i]) : a[i] + b[i];
}
