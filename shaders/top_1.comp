// One round of the search for the largest candidate. An invocation takes every `survivors`th one, so
// that neighbours read neighbouring words.
#version 450
#include "include/common.glsl"
#include "include/candidates.glsl"

void main() {
    const uint token = THREAD_INDEX / p.survivors, own = THREAD_INDEX % p.survivors;
    if (token >= p.tokens) return;
    uvec2 best = candidate(token, own);
    for (uint step = 0; step < p.block; step += 8) UNROLLED(i, 8) {
        const uvec2 rival = candidate(token, min(own + (step + i) * p.survivors, p.candidates - 1));
        if (order(rival.x) > order(best.x) || order(rival.x) == order(best.x) && rival.y < best.y) best = rival;
    }
    results[THREAD_INDEX] = best;
}
