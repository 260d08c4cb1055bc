// Takes the `count` blocks with the best scores, in rising order. A workgroup takes a token.
//
// Scores are not negative, so their bits sort as they do. The lowest score to take is found a byte at a time, by
// counting. Then each invocation writes what it finds in its own run of blocks.
#version 450
#extension GL_KHR_memory_scope_semantics : require
#include "include/common.glsl"

PARAMETERS(uint first_token; uint stride; uint count;);
INPUT(0, uint, scores);
STEP_INPUT(1);
OUTPUT(0, float, results);
#include "include/step.glsl"

shared uint histogram[256];
shared uvec2 counts[WORKGROUP];  // of scores above the lowest, and equal to it
shared uint lowest, wanted;      // the bytes found so far, and how many to take of the scores that start with them

void main() {
    const uint token = p.first_token + GROUP_INDEX, own = gl_LocalInvocationID.x;
    const uint finished = (position_of(token) + 1) / DEPTH, row = GROUP_INDEX * p.stride;
    if (finished <= p.count) {
        for (uint i = own; i < p.count; i += WORKGROUP) results[token * p.count + i] = i < finished ? float(i) : 0.0;
        return;
    }
    if (own == 0) lowest = 0, wanted = p.count;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (uint i = own; i < 256; i += WORKGROUP) histogram[i] = 0;
        barrier();
        for (uint block = own; block < finished; block += WORKGROUP) {
            const uint digits = (scores[row + block] ^ lowest) >> shift;
            if (digits >= 256) continue;
            atomicAdd(histogram[digits], 1u, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
        }
        barrier();
        if (own == 0) {
            uint digit = 255;
            for (; digit > 0 && histogram[digit] < wanted; digit--) wanted -= histogram[digit];
            lowest |= digit << shift;
        }
        barrier();
    }

    const uint run = CEIL_DIV(finished, WORKGROUP), end = min(own * run + run, finished);
    uvec2 found = uvec2(0);
    for (uint block = own * run; block < end; block++) found += uvec2(scores[row + block] > lowest, scores[row + block] == lowest);
    counts[own] = found;
    barrier();
    uvec2 before = uvec2(0);
    for (uint other = 0; other < own; other++) before += counts[other];
    for (uint block = own * run; block < end; block++) {
        const uint score = scores[row + block], place = before.x + min(before.y, wanted);
        if (score > lowest || score == lowest && before.y < wanted) results[token * p.count + place] = float(block);
        before += uvec2(score > lowest, score == lowest);
    }
}
