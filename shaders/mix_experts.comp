// Adds up the outputs of each token's experts, by their shares. Picks of experts that are not here
// were not computed, and are left out.
#version 450
#include "include/common.glsl"
#include "include/routes.glsl"

const uint STORE = 0, ADD_RESIDUAL = 1;

PARAMETERS(uint tokens; uint first_expert; uint experts; float scale;);
INPUT(0, float, outputs);
INPUT(2, float, residual);
OUTPUT(0, float, results);

void main() {
    const uint token = THREAD_INDEX / COLUMNS, column = THREAD_INDEX % COLUMNS;
    if (token >= p.tokens) return;
    float sum = 0.0;
    UNROLLED(i, GROUP) {
        const uint pick = token * GROUP + i;
        if (expert_of(pick) - p.first_expert < p.experts) sum = fma(routes[pick].x, outputs[pick * COLUMNS + column], sum);
    }
    results[THREAD_INDEX] = OPERATION == ADD_RESIDUAL ? fma(sum, p.scale, residual[THREAD_INDEX]) : sum * p.scale;
}
