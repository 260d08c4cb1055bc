// Arithmetic on single numbers, where no product precedes it: `residual + scale * f(a, b)`. An operand may be
// scaled on the way in and, under BROADCAST, repeated.
#version 450
#include "include/common.glsl"
#include "include/vector.glsl"

const uint COPY = 0, ADD = 1, MULTIPLY = 2, GATE = 3, BIAS = 4, GAIN = 5, SOFT_CAP = 6, SIGNED_ROOT = 7;
const uint RESIDUAL = 1, BROADCAST = 2;

struct Operand {
    uint width;
    uint each;
    float factor;
};

PARAMETERS(uint count; uint width; float scale; float cap; Operand operands[2];);
INPUT(0, float, a);
INPUT(1, float, b);
INPUT(2, float, residual);
OUTPUT(0, float, results);

float operand(uint which) {
    const Operand it = p.operands[which];
    uint at = THREAD_INDEX;
    if (has_extra(BROADCAST)) at = at / p.width * it.width + at % p.width / it.each % it.width;
    return it.factor * (which == 0 ? a[at] : b[at]);
}

void main() {
    if (THREAD_INDEX >= p.count) return;
    float x = operand(0);
    if (OPERATION == ADD) x += operand(1);
    if (OPERATION == MULTIPLY) x *= operand(1);
    if (OPERATION == GATE) x = gated(x, operand(1));
    if (OPERATION == BIAS) x += vector_entry(0, THREAD_INDEX % p.width);
    if (OPERATION == GAIN) x *= vector_entry(0, THREAD_INDEX % p.width);
    if (OPERATION == SOFT_CAP) x = isnan(x) ? x : soft_capped(x, p.cap);
    if (OPERATION == SIGNED_ROOT) x = isnan(x) ? x : sign(x) * sqrt(max(abs(x), 1e-6));
    results[THREAD_INDEX] = has_extra(RESIDUAL) ? fma(x, p.scale, residual[THREAD_INDEX]) : x * p.scale;
}
