// Causal flash attention in registers. A team holds QUERIES queries, its lanes sharing out the
// dimensions, and takes DEPTH keys at a time.
//
// The teams of a workgroup take different queries or, under SPLIT, different keys, whose partial
// results merge_splits.comp then joins.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/attention.glsl"
#include "include/splits.glsl"

OUTPUT(1, vec2, statistics);

const uint OWN = CEIL_DIV(EIGHTS, LANES), OWN_VALUES = CEIL_DIV(VALUE_EIGHTS, LANES);

mat2x4 queries[QUERIES][OWN], sums[QUERIES][OWN_VALUES];
float peaks[QUERIES], totals[QUERIES];

bool owns(uint i) {
    return EIGHTS % LANES == 0 || lane() + i * LANES < EIGHTS;
}

uint own_eight(uint i) {
    return owns(i) ? lane() + i * LANES : 0;
}

bool owns_value(uint i) {
    return VALUE_EIGHTS % LANES == 0 || lane() + i * LANES < VALUE_EIGHTS;
}

#include "include/new_heads.glsl"

const bool NEW_HEADS = VECTOR_FORMAT != NO_VECTOR;

// Whether a query takes this key from the cache.
bool sees(uint position, uint key) {
    return (NEW_HEADS ? key < position : key <= position) && key >= first_seen(position) && is_in_shard(min(key, position));
}

// Keys after `last` are masked. They may hold anything, so `last` is read in their place.
void attend(uint key_head, uint first_query, uint first_key, uint last) {
    float scores[QUERIES][DEPTH];
    UNROLLED(key, DEPTH) {
        UNROLLED(query, QUERIES) scores[query][key] = 0.0;
        UNROLLED(i, OWN) {
            const mat2x4 k = read_cache(KEYS, min(first_key + key, last), key_head, own_eight(i));
            UNROLLED(query, QUERIES) UNROLLED(side, 2) {
                scores[query][key] = add_dot(scores[query][key], queries[query][i][side], k[side]);
            }
        }
    }
    UNROLLED(query, QUERIES) {
        const uint position = query_position(first_query + query);
        float peak = peaks[query];
        UNROLLED(key, DEPTH) {
            const float score = capped(team_sum(scores[query][key]));
            scores[query][key] = sees(position, first_key + key) ? score : MASKED;
            peak = max(peak, scores[query][key]);
        }
        const float decay = exp2(peaks[query] - peak);
        peaks[query] = peak;
        totals[query] *= decay;
        UNROLLED(i, OWN_VALUES) sums[query][i] *= decay;
        UNROLLED(key, DEPTH) {
            scores[query][key] = sees(position, first_key + key) ? exp2(scores[query][key] - peak) : 0.0;
            totals[query] += scores[query][key];
        }
    }
    UNROLLED(i, OWN_VALUES) UNROLLED(key, DEPTH) {
        // The place of a value that is only now being stored may hold anything, and so must not even count zero times.
        const bool is_unwritten = has_extra(NEW_VALUES) && first_key + key >= last;
        const mat2x4 v = is_unwritten ? mat2x4(0.0) : read_cache(VALUES, min(first_key + key, last), key_head, own_eight(i));
        UNROLLED(query, QUERIES) UNROLLED(side, 2) {
            sums[query][i][side] = fma(vec4(scores[query][key]), v[side], sums[query][i][side]);
        }
    }
}

void main() {
    find_span();
    const uint together = SPLIT ? QUERIES : QUERIES * TEAMS, blocks = CEIL_DIV(p.tokens * GROUP, together);
    const uint key_head = span_group % KEY_HEADS, block = span_group / KEY_HEADS % blocks;
    const uint first_query = block * together + (SPLIT ? 0 : team() * QUERIES);
    const uint last = query_position(block * together + together - 1);
    const uint start = first_seen(SPLIT ? span_position : query_position(block * together));
    const uint length = span_position + p.tokens - start;

    const uint share = SPLIT ? keys_per_split(length, p.splits) : last + 1 - start;
    const uint first_split = SPLIT ? span_group / KEY_HEADS / blocks * TEAMS : 0;
    const uint split = SPLIT ? first_split + team() : 0;
    if (first_split * share >= length) return;

    UNROLLED(query, QUERIES) {
        const uint row = query_row(key_head, first_query + query);
        const bool has_sink = has_extra(SINKS) && split == 0 && p.shard == 0;
        const float scale = score_scale(query_position(first_query + query));
        peaks[query] = has_sink ? sink_score(key_head, first_query + query) : MASKED;
        totals[query] = float(has_sink);
        if (NEW_HEADS) finish_head(QUERY_HEADS, row, queries[query]);
        UNROLLED(i, OWN) {
            const uint at = (row * EIGHTS + own_eight(i)) * 2;
            if (!NEW_HEADS) queries[query][i] = mat2x4(q[at], q[at + 1]);
            queries[query][i] *= owns(i) ? scale : 0.0;
        }
        UNROLLED(i, OWN_VALUES) sums[query][i] = mat2x4(0.0);
    }
    if (NEW_HEADS && first_split == 0) start_from_new_key(key_head, split == 0, split == 0 && first_query == 0);

    [[dont_unroll]] for (uint key = 0; key < share; key += DEPTH) {
        attend(key_head, first_query, start + split * share + key, last);
    }

    if (split * share >= length) return;
    UNROLLED(query, QUERIES) if (is_query(first_query + query)) {
        uint row = query_row(key_head, first_query + query);
        // Partial results count from the dispatch's first token.
        if (SPLIT) row += (p.shard * p.splits + split) * p.rows - p.first_token * KEY_HEADS * GROUP;
        const float factor = SPLIT ? 1.0 : 1.0 / totals[query];
        UNROLLED(i, OWN_VALUES) UNROLLED(side, 2) if (owns_value(i)) {
            results[(row * VALUE_EIGHTS + own_eight(i)) * 2 + side] = sums[query][i][side] * factor;
        }
        if (SPLIT && lane() == 0) statistics[row] = vec2(peaks[query], totals[query]);
    }
}
