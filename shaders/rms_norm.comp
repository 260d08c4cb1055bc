// RMS norm of runs of COLUMNS numbers, a team for each. Under GAIN, each column of the result is then multiplied by
// a number of its own.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/vector.glsl"

const uint STORE = 0, ADD_RESIDUAL = 1;
const uint GAIN = 1;

PARAMETERS(uint runs; float epsilon; float scale; uint runs_a_row;);
INPUT(0, vec4, x);
INPUT(2, vec4, residual);
INPUT(3, vec4, last_gains);
OUTPUT(0, vec4, results);

const uint QUADS = COLUMNS / 4;

void main() {
    const uint run = GROUP_INDEX * TEAMS + team(), first = min(run, p.runs - 1) * QUADS;
    float squares = 0.0;
    for (uint quad = lane(); quad < QUADS; quad += LANES) squares = add_dot(squares, x[first + quad], x[first + quad]);
    const float factor = p.scale * inversesqrt(team_sum(squares) / float(COLUMNS) + p.epsilon);
    if (run >= p.runs) return;
    for (uint quad = lane(); quad < QUADS; quad += LANES) {
        const vec4 normed = x[first + quad] * factor * vector_quad(0, quad);
        const vec4 sum = OPERATION == ADD_RESIDUAL ? residual[first + quad] + normed : normed;
        results[first + quad] = has_extra(GAIN) ? sum * last_gains[run % p.runs_a_row * QUADS + quad] : sum;
    }
}
