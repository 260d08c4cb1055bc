// Adds up runs of `each` columns, and `times` such runs that lie a row of results apart. A team takes a result.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"

PARAMETERS(uint count; uint width; uint each; uint times;);
INPUT(0, float, x);
OUTPUT(0, float, results);

void main() {
    const uint index = GROUP_INDEX * TEAMS + team(), own = min(index, p.count - 1);
    const uint token = own / p.width, column = own % p.width;
    float sum = 0.0;
    for (uint copy = 0; copy < p.times; copy++) {
        const uint first = ((token * p.times + copy) * p.width + column) * p.each;
        for (uint i = lane(); i < p.each; i += LANES) sum += x[first + i];
    }
    sum = team_sum(sum);
    if (index < p.count && lane() == 0) results[index] = sum;
}
