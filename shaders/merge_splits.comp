// Joins the partial results of split attention, an invocation for four dimensions of one query.
#version 450
#include "include/common.glsl"
#include "include/splits.glsl"

PARAMETERS(uint tokens; uint splits; uint rows; uint first_token; uint heads; uint shards;);
INPUT(0, vec4, partials);
INPUT(1, vec2, statistics);  // each split's largest score, and its sum of weights
STEP_INPUT(2);
OUTPUT(0, vec4, results);
#include "include/step.glsl"

const uint QUADS = VALUE_SIZE / 4;

void main() {
    const uint row = THREAD_INDEX / QUADS;
    if (row >= p.rows) return;
    const uint span_token = SEVERAL_SPANS ? p.first_token + row / p.heads / p.tokens * p.tokens : 0;
    const uint position = position_among_seen(position_of(span_token));
    const uint length = position + p.tokens - first_seen(position), shards = SHARD_ROWS == 0 ? 1 : p.shards;
    const uint used = CEIL_DIV(length, keys_per_split(length, p.splits));
    float peak = -1e30, total = 0.0;
    vec4 sum = vec4(0.0);
    // Eight at a time, so that their loads are in flight together.
    for (uint shard = 0; shard < shards; shard++) for (uint first = 0; first < used; first += 8) UNROLLED(i, 8) {
        const uint split = shard * p.splits + min(first + i, used - 1);
        const vec2 part = statistics[split * p.rows + row];
        const float new_peak = max(peak, part.x);
        const float decay = exp2(peak - new_peak), weight = first + i < used ? exp2(part.x - new_peak) : 0.0;
        total = total * decay + part.y * weight;
        sum = sum * decay + partials[split * p.rows * QUADS + THREAD_INDEX] * weight;
        peak = new_peak;
    }
    results[p.first_token * p.heads * QUADS + THREAD_INDEX] = sum / total;
}
