// Joins each head from two parts, of COLUMNS and of HEAD_SIZE numbers. The first may be normed on the way, and the
// second rotated. A team takes a head.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/rope.glsl"
#include "include/vector.glsl"

PARAMETERS(uint rows; uint heads; float epsilon;);
INPUT(0, vec2, firsts);
INPUT(3, float, seconds);
OUTPUT(0, vec2, results);

const uint FIRST_PAIRS = COLUMNS / 2, SECOND_PAIRS = HEAD_SIZE / 2;
const bool NORMED = VECTOR_FORMAT != NO_VECTOR;

void main() {
    const uint index = GROUP_INDEX * TEAMS + team(), row = min(index, p.rows - 1);
    float squares = 0.0;
    if (NORMED) for (uint pair = lane(); pair < FIRST_PAIRS; pair += LANES) {
        squares += dot(firsts[row * FIRST_PAIRS + pair], firsts[row * FIRST_PAIRS + pair]);
    }
    const float factor = NORMED ? inversesqrt(team_sum(squares) / float(COLUMNS) + p.epsilon) : 1.0;
    if (index >= p.rows) return;

    const uint head = row * (FIRST_PAIRS + SECOND_PAIRS);
    for (uint pair = lane(); pair < FIRST_PAIRS; pair += LANES) {
        const vec2 gains = NORMED ? vec2(vector_entry(0, 2 * pair), vector_entry(0, 2 * pair + 1)) : vec2(1.0);
        results[head + pair] = firsts[row * FIRST_PAIRS + pair] * factor * gains;
    }
    for (uint pair = lane(); pair < SECOND_PAIRS; pair += LANES) {
        const uint first = row * HEAD_SIZE;
        const vec2 both = vec2(seconds[first + rotary_column(pair, 0)], seconds[first + rotary_column(pair, 1)]);
        results[head + FIRST_PAIRS + pair] = rotate(both, pair, row / p.heads);
    }
}
