// Replaces the expert of each pick by its entry in a table.
#version 450
#include "include/common.glsl"

PARAMETERS(uint picks; uint experts;);
INPUT(0, vec2, routes);
INPUT(1, float, table);
OUTPUT(0, vec2, results);

void main() {
    if (THREAD_INDEX >= p.picks) return;
    const vec2 route = routes[THREAD_INDEX];
    results[THREAD_INDEX] = vec2(route.x, table[min(uint(route.y), p.experts - 1)]);
}
