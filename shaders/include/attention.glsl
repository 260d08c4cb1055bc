// What the attention kernels share. The queries of one key head are numbered token by token, GROUP
// to a token, so that those which are computed together read the same keys.
//
// A dispatch takes spans of `tokens` tokens each, from `first_token` on, and has `span_groups` workgroups for each.
#include "include/cache.glsl"

PARAMETERS(
    uint tokens; uint splits; float scale; float epsilon;  // the scale includes log2(e), for `exp2`
    uint first_token; uint span_groups; uint rows; uint shard;
    float soft_cap; float beta; uint period;               // the cap includes log2(e) too
);
INPUT(0, vec4, q);
INPUT(1, uvec4, key_halves);
INPUT(1, uvec2, key_bytes);
INPUT(1, uint, key_nibbles);
INPUT(1, float, key_scales);
INPUT(2, uvec4, value_halves);
INPUT(2, uvec2, value_bytes);
INPUT(2, uint, value_nibbles);
INPUT(2, float, value_scales);
STEP_INPUT(3);
INPUT(4, float, sinks);
INPUT(4, float, chosen_blocks);
OUTPUT(0, vec4, results);
#include "include/step.glsl"

const uint KEY_HEADS = COLUMNS / HEAD_SIZE;
const uint SINKS = 1, SOFT_CAP = 2, TEMPERATURE = 4, NEW_VALUES = 8;
const uint EIGHTS = HEAD_SIZE / 8, VALUE_EIGHTS = VALUE_SIZE / 8;
const uint KEYS = 0, VALUES = 1;
const float MASKED = -1e30;

// This workgroup's span, and its own number among that span's workgroups.
uint span_token, span_position, span_home, span_group;

void find_span() {
    span_token = SEVERAL_SPANS ? p.first_token + GROUP_INDEX / p.span_groups * p.tokens : 0;
    span_group = SEVERAL_SPANS ? GROUP_INDEX % p.span_groups : GROUP_INDEX;
    span_position = position_among_seen(position_of(span_token));
    span_home = home_of(span_token);
}

// The reverse of `position_among_seen`.
uint true_position(uint position) {
    if (!SPARSE) return position;
    const uint finished = (position_of(span_token) + 1) / BLOCK_DIVISOR, index = position / BLOCK_DIVISOR;
    const bool is_chosen = index < min(finished, SEEN_BLOCKS);
    const uint block = is_chosen ? uint(chosen_blocks[span_token * SEEN_BLOCKS + index]) : finished;
    return block * BLOCK_ROWS + position % BLOCK_DIVISOR;
}

// Within this dispatch's shard. A row of an earlier shard wraps around, and so is past the end too.
uint cached_row(uint position) {
    return cache_row(span_home, true_position(position)) - p.shard * SHARD_ROWS;
}

bool is_in_shard(uint position) {
    return SHARD_ROWS == 0 || cached_row(position) < SHARD_ROWS;
}

// Eight dimensions of a key or a value.
mat2x4 read_cache(uint which, uint position, uint key_head, uint eight) {
    if (!is_in_shard(position)) return mat2x4(0.0);
    position = cached_row(position);
    const uint column = key_head * HEAD_SIZE + eight * 8;
    if (QUANTISED_CACHE) {
        const uint scale_at = cache_scale_word(position, column);
        const float scale = which == KEYS ? key_scales[scale_at] : value_scales[scale_at];
        if (CACHE_BITS == 4) {
            const uint word = which == KEYS ? key_nibbles[cache_word(position, column)] : value_nibbles[cache_word(position, column)];
            // A nibble in the high half of a byte is a signed number, sixteen times too large.
            return mat2x4(unpack_signed_bytes(word << 4 & 0xf0f0f0f0u), unpack_signed_bytes(word & 0xf0f0f0f0u)) * (scale / 16.0);
        }
        const uint at = position * (CACHE_ROW_WORDS / 2) + column / 8;
        const uvec2 bytes = which == KEYS ? key_bytes[at] : value_bytes[at];
        return mat2x4(unpack_signed_bytes(bytes.x), unpack_signed_bytes(bytes.y)) * scale;
    }
    const uint at = position * (CACHE_ROW_WORDS / 4) + column / 8;
    const uvec4 halves = which == KEYS ? key_halves[at] : value_halves[at];
    return mat2x4(unpack_halves(halves.xy), unpack_halves(halves.zw));
}

bool is_query(uint query) {
    return query < p.tokens * GROUP;
}

// A query past the end stands for the last one, here and in `query_row`.
uint query_position(uint query) {
    return span_position + min(query / GROUP, p.tokens - 1);
}

float score_scale(uint position) {
    return has_extra(TEMPERATURE) ? p.scale * (1.0 + p.beta * log(1.0 + float(position / p.period))) : p.scale;
}

float capped(float score) {
    return has_extra(SOFT_CAP) ? soft_capped(score, p.soft_cap) : score;
}

// A sink counts as a key that comes before all others, and whose value is zero.
float sink_score(uint key_head, uint query) {
    return sinks[key_head * GROUP + query % GROUP] * 1.4426950409;
}

// Which head in the input and the output is this query's.
uint query_row(uint key_head, uint query) {
    return ((span_token + min(query / GROUP, p.tokens - 1)) * KEY_HEADS + key_head) * GROUP + query % GROUP;
}
