// What comes between the products and attention where they could not do it themselves: a bias or a
// norm, RoPE, and the write to the cache. A team takes a head. The workgroups take the queries, then
// the keys, and then, if there are enough of them, the values.
#version 450
#define SEVERAL_VECTORS
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/rope.glsl"
#include "include/vector.glsl"

const uint PLAIN = 0, BIAS = 1, NORM_HEAD = 2, NORM_ROW = 3;
const uint NORM_VALUES = 1;
const uint KEY_HEADS = COLUMNS / HEAD_SIZE;

PARAMETERS(uint tokens; float epsilon;);
INPUT(0, float, queries);
INPUT(1, float, keys);
STEP_INPUT(3);
INPUT(4, float, values);
OUTPUT(0, uint, query_words);
OUTPUT(1, uint, key_words);
OUTPUT(2, uint, value_words);
#include "include/step.glsl"

float raw(uint part, uint at) {
    if (part == 0) return queries[at];
    return part == 1 ? keys[at] : values[at];
}

void store(uint part, uint at, uint word) {
    if (part == 0) query_words[at] = word;
    else if (part == 1) key_words[at] = word;
    else value_words[at] = word;
}

float norm_factor(uint part, uint first, uint count) {
    float squares = 0.0;
    for (uint i = lane(); i < count; i += LANES) squares = fma(raw(part, first + i), raw(part, first + i), squares);
    return inversesqrt(team_sum(squares) / float(count) + p.epsilon);
}

void main() {
    const uint query_groups = CEIL_DIV(p.tokens * KEY_HEADS * GROUP, TEAMS);
    const uint key_groups = CEIL_DIV(p.tokens * KEY_HEADS, TEAMS), later = GROUP_INDEX - query_groups;
    const uint part = GROUP_INDEX < query_groups ? 0 : 1 + later / key_groups;
    const uint heads = part == 0 ? KEY_HEADS * GROUP : KEY_HEADS, width = heads * HEAD_SIZE;
    const uint index = (part == 0 ? GROUP_INDEX : later % key_groups) * TEAMS + team();
    const uint token = min(index / heads, p.tokens - 1), row = token * width, head = index % heads * HEAD_SIZE;

    const bool normed = OPERATION >= NORM_HEAD && (part < 2 || has_extra(NORM_VALUES));
    float factor = 1.0;
    if (normed) factor = OPERATION == NORM_HEAD ? norm_factor(part, row + head, HEAD_SIZE) : norm_factor(part, row, width);
    if (index >= p.tokens * heads) return;

    for (uint pair = lane(); pair < HEAD_SIZE / 2; pair += LANES) {
        vec2 both;
        UNROLLED(side, 2) {
            const uint within = part < 2 ? rotary_column(pair, side) : 2 * pair + side;
            both[side] = raw(part, row + head + within);
            if (OPERATION == BIAS) both[side] += vector_entry(part, head + within);
            if (normed) both[side] *= factor * vector_entry(part, OPERATION == NORM_HEAD ? within : head + within);
        }
        if (part < 2) both = rotate(both, pair, token);
        if (part == 0 || CACHE_BITS < 16) {
            UNROLLED(side, 2) store(part, row + head + 2 * pair + side, floatBitsToUint(both[side]));
        } else {
            store(part, (cache_row_of(token) * width + head) / 2 + pair, pack_nearest(both));
        }
    }
}
