// Picks each token's experts, and their shares by softmax. A workgroup takes a token.
#version 450
#include "include/common.glsl"
#include "include/order.glsl"

const uint AMONG_ALL = 0, AMONG_PICKED = 1;

PARAMETERS(uint picks;);
INPUT(0, float, logits);
OUTPUT(0, vec2, routes);

shared vec2 picked[64];

void main() {
    const uint row = GROUP_INDEX * COLUMNS;
    for (uint own = gl_LocalInvocationID.x; own < COLUMNS; own += WORKGROUP) {
        const uint key = order(floatBitsToUint(logits[row + own]));
        uint rank = 0;
        for (uint other = 0; other < COLUMNS; other++) {
            const uint rival = order(floatBitsToUint(logits[row + other]));
            rank += uint(rival > key || rival == key && other < own);
        }
        if (rank < p.picks) picked[rank] = vec2(logits[row + own], own);
    }
    barrier();

    const uint pick = gl_LocalInvocationID.x;
    if (pick >= p.picks) return;
    float total = 0.0;
    for (uint i = 0; i < (OPERATION == AMONG_ALL ? COLUMNS : p.picks); i++) {
        total += exp((OPERATION == AMONG_ALL ? logits[row + i] : picked[i].x) - picked[0].x);
    }
    routes[GROUP_INDEX * p.picks + pick] = vec2(exp(picked[pick].x - picked[0].x) / total, picked[pick].y);
}
