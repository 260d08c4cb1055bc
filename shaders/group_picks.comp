// Sorts a step's picks by expert, into tiles of TILE_TOKENS slots that have one expert each. Runs as a
// single workgroup. The order within an expert is arbitrary, and changes no result.
#version 450
#include "include/common.glsl"
#include "include/routes.glsl"

PARAMETERS(uint picks; uint slots; uint first_expert; uint experts;);
OUTPUT(0, uvec2, sorted);

shared uint cursors[1024];  // each expert's count, and then its next slot
shared uint used;

#define EACH(i, first, end) for (uint i = (first) + gl_LocalInvocationID.x; i < (end); i += WORKGROUP)

uint whole_tiles(uint slots) {
    return CEIL_DIV(slots, TILE_TOKENS) * TILE_TOKENS;
}

void main() {
    EACH(expert, 0, p.experts) cursors[expert] = 0;
    barrier();
    EACH(pick, 0, p.picks) {
        const uint expert = expert_of(pick) - p.first_expert;
        if (expert < p.experts) atomicAdd(cursors[expert], 1);
    }
    barrier();
    if (gl_LocalInvocationID.x == 0) {
        uint next = 0;
        for (uint expert = 0; expert < p.experts; expert++) {
            const uint count = cursors[expert];
            cursors[expert] = next;
            next += whole_tiles(count);
        }
        used = next;
    }
    barrier();
    EACH(pick, 0, p.picks) {
        const uint expert = expert_of(pick) - p.first_expert;
        if (expert < p.experts) sorted[atomicAdd(cursors[expert], 1)] = uvec2(pick, expert_of(pick));
    }
    barrier();
    EACH(expert, 0, p.experts) {
        for (uint slot = cursors[expert]; slot < whole_tiles(cursors[expert]); slot++) sorted[slot] = uvec2(NO_PICK);
    }
    EACH(slot, used, p.slots) sorted[slot] = uvec2(NO_PICK);
}
