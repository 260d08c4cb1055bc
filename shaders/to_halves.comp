// Converts each token's inputs to f16, padded with zeros to whole units. Real models have
// activations beyond the range of f16, so a token is scaled into it.
#version 450
#include "include/common.glsl"
#include "include/conversion.glsl"

OUTPUT(0, uvec2, halves);
OUTPUT(1, float, scales);

// For sums in f32 the largest input becomes 1,024. For sums in f16 the inputs' magnitudes add up to 64, so
// whatever they were, no sum overflows with weights of up to 1,000.
const uint FOR_SINGLE_SUMS = 0, FOR_HALF_SUMS = 1;
const uint PADDED_QUADS = CEIL_DIV(COLUMNS, 32) * 8;

void main() {
    float peak = 1e-30, total = 1e-30, squares = 0.0;
    EACH_QUAD(QUADS) {
        const vec4 raw = raw_quad(QUAD), sizes = abs(with_gains(raw, QUAD));
        squares = add_dot(squares, raw, raw);
        peak = max(peak, largest(sizes));
        total = add_dot(total, sizes, vec4(1.0));
    }
    const float scale = OPERATION == FOR_HALF_SUMS ? team_sum(total) / 64.0 : team_max(peak) / 1024.0;
    const float factor = norm_factor(squares);
    if (own_token() >= p.tokens) return;
    if (lane() == 0) scales[own_token()] = scale * factor;
    EACH_QUAD(PADDED_QUADS) {
        // Past the end it repeats the last quad, since a branch would put the loads in single file.
        const uint quad = min(QUAD, PADDED_QUADS - 1);
        const vec4 scaled = with_gains(raw_quad(quad), quad) / scale;
        halves[own_token() * PADDED_QUADS + quad] = uvec2(pack_nearest(scaled.xy), pack_nearest(scaled.zw));
    }
}
