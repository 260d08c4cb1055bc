// Picks each token's experts, and their shares by a sigmoid. A team of SUBGROUP lanes takes a token.
#version 450
#define SIGMOID
#define GROUPED
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/vector.glsl"
#include "include/router.glsl"

PARAMETERS(uint tokens;);

void main() {
    const uint token = GROUP_INDEX * TEAMS + team();
    pick_experts(min(token, p.tokens - 1), GROUP);
    write_routes(token, token < p.tokens);
}
