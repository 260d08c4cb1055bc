// One round of a tournament: of each block of candidates, the best few go on, in order.
// A candidate counts those in its block that beat it, which needs no barrier.
#version 450
#include "include/common.glsl"
#include "include/candidates.glsl"

void main() {
    const uint groups_per_token = CEIL_DIV(p.candidates, WORKGROUP), token = GROUP_INDEX / groups_per_token;
    const uint first = GROUP_INDEX % groups_per_token * WORKGROUP, block = first / p.block;
    const uint own = first + gl_LocalInvocationID.x, end = min((block + 1) * p.block, p.candidates);
    const uvec2 ours = candidate(token, min(own, end - 1));
    const uint key = order(ours.x);

    uint rank = 0;
    for (uint eight = block * p.block; eight < end; eight += 8) UNROLLED(i, 8) {
        const uint other = eight + i, rival = order(candidate(token, min(other, end - 1)).x);
        rank += uint(other < end && (rival > key || rival == key && other < own));
    }
    if (own < end && rank < p.best) results[token * p.survivors + block * p.best + rank] = ours;
}
