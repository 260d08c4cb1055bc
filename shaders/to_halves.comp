// Converts each token's inputs to f16, padded with zeros to whole units. Real models have
// activations beyond the range of f16, so a token is scaled into it.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"

PARAMETERS(uint tokens;);
INPUT(0, vec4, x);
OUTPUT(0, uvec2, halves);
OUTPUT(1, float, scales);

const uint QUADS = COLUMNS / 4, PADDED_QUADS = CEIL_DIV(COLUMNS, 32) * 8;

void main() {
    const uint token = GROUP_INDEX * TEAMS + team(), first = min(token, p.tokens - 1) * QUADS;
    float peak = 1e-30;
    for (uint quad = lane(); quad < QUADS; quad += LANES) peak = max(peak, largest(abs(x[first + quad])));
    const float scale = team_max(peak) / 1024.0;
    if (token >= p.tokens) return;
    for (uint quad = lane(); quad < PADDED_QUADS; quad += LANES) {
        const vec4 scaled = quad < QUADS ? x[first + quad] / scale : vec4(0.0);
        halves[token * PADDED_QUADS + quad] = uvec2(pack_nearest(scaled.xy), pack_nearest(scaled.zw));
    }
    if (lane() == 0) scales[token] = scale;
}
