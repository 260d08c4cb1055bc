// RMS norm of runs of COLUMNS numbers, a team for each.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/vector.glsl"

PARAMETERS(uint runs; float epsilon;);
INPUT(0, vec4, x);
OUTPUT(0, vec4, results);

const uint QUADS = COLUMNS / 4;

void main() {
    const uint run = GROUP_INDEX * TEAMS + team(), first = min(run, p.runs - 1) * QUADS;
    float squares = 0.0;
    for (uint quad = lane(); quad < QUADS; quad += LANES) squares = add_dot(squares, x[first + quad], x[first + quad]);
    const float factor = inversesqrt(team_sum(squares) / float(COLUMNS) + p.epsilon);
    if (run >= p.runs) return;
    for (uint quad = lane(); quad < QUADS; quad += LANES) {
        results[first + quad] = x[first + quad] * factor * vector_quad(quad);
    }
}
