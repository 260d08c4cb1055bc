// What the conversions of a product's input share. A team takes a token, and applies the RMS norm that
// precedes the product, if there is one.
#include "include/team.glsl"
#include "include/vector.glsl"

PARAMETERS(uint tokens; float epsilon;);
INPUT(0, vec4, x);

const uint QUADS = COLUMNS / 4;
const bool NORMED = VECTOR_FORMAT != NO_VECTOR;

// Shares `count` quads among the team, eight loads at a time. Inside, QUAD may be past the end.
#define QUAD (first_quad + i * LANES)
#define EACH_QUAD(count) \
    [[dont_unroll]] for (uint first_quad = lane(); first_quad < (count); first_quad += 8 * LANES) UNROLLED(i, 8)

uint own_token() {
    return GROUP_INDEX * TEAMS + team();
}

// Zeros past the end of the row. A team past the last token reads the last.
vec4 raw_quad(uint quad) {
    const vec4 numbers = x[min(own_token(), p.tokens - 1) * QUADS + min(quad, QUADS - 1)];
    return quad < QUADS ? numbers : vec4(0.0);
}

vec4 with_gains(vec4 raw, uint quad) {
    return NORMED ? raw * vector_quad(0, min(quad, QUADS - 1)) : raw;
}

// The rest of the norm. It is one factor for the token, and so goes into the scales.
float norm_factor(float own_squares) {
    return NORMED ? inversesqrt(team_sum(own_squares) / float(COLUMNS) + p.epsilon) : 1.0;
}
