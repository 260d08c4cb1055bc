// Arithmetic on single numbers, where no product precedes it.
#version 450
#include "include/common.glsl"
#include "include/vector.glsl"

const uint ADD = 0, GATE = 1, BIAS = 2, SCALE = 3, MULTIPLY = 4;

PARAMETERS(uint count; float factor;);
INPUT(0, float, a);
INPUT(1, float, b);
OUTPUT(0, float, results);

void main() {
    const uint i = THREAD_INDEX;
    if (i >= p.count) return;
    if (OPERATION == ADD) results[i] = a[i] + b[i];
    if (OPERATION == GATE) results[i] = gated(a[i], b[i]);
    if (OPERATION == BIAS) results[i] = a[i] + vector_entry(0, i % COLUMNS);
    if (OPERATION == SCALE) results[i] = a[i] * p.factor;
    if (OPERATION == MULTIPLY) results[i] = a[i] * b[i];
}
