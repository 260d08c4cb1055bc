// One round of a tournament: of each block of candidates, the best few go on, in order.
// A candidate counts those in its block that beat it, which needs no barrier.
#version 450
#include "include/common.glsl"

const uint FIRST_ROUND = 0, LATER_ROUND = 1;

PARAMETERS(uint tokens; uint candidates; uint block; uint best; uint survivors;);
INPUT(0, uint, logits);
INPUT(0, uvec2, earlier);  // a value and its index, both the bits of floats
OUTPUTS(uvec2, results);

uint bits_of(uint at) {
    return OPERATION == FIRST_ROUND ? logits[at] : earlier[at].x;
}

// An integer with the order of the float, and NaN above all.
uint order(uint bits) {
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0xffffffffu;
    return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}

void main() {
    const uint groups_per_token = CEIL_DIV(p.candidates, WORKGROUP), token = GROUP_INDEX / groups_per_token;
    const uint first = GROUP_INDEX % groups_per_token * WORKGROUP, block = first / p.block;
    const uint own = first + gl_LocalInvocationID.x, row = token * p.candidates;
    const uint bits = bits_of(row + min(own, p.candidates - 1)), key = order(bits);

    uint rank = 0;
    const uint end = min((block + 1) * p.block, p.candidates);
    for (uint eight = block * p.block; eight < end; eight += 8) UNROLLED(i, 8) {
        const uint other = eight + i, rival = order(bits_of(row + min(other, end - 1)));
        rank += uint(other < end && (rival > key || rival == key && other < own));
    }
    if (own >= p.candidates || rank >= p.best) return;
    const uint index = OPERATION == FIRST_ROUND ? floatBitsToUint(float(own)) : earlier[row + own].y;
    results[0].at[token * p.survivors + block * p.best + rank] = uvec2(bits, index);
}
