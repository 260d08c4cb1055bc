// Causal flash attention for prompts, on matrix units. Each subgroup holds MATRIX_M queries, a team
// for each, and the workgroup shares tiles of DEPTH keys.
#version 450
#include "include/common.glsl"
#include "include/cooperative.glsl"
#include "include/team.glsl"
#include "include/attention.glsl"

// Rows are padded against bank conflicts.
const uint STRIDE = EIGHTS + 1, SCORE_STRIDE = DEPTH + 4, WEIGHT_STRIDE = DEPTH / 8 + 1;
const uint OWN_KEYS = DEPTH / LANES;

shared uvec4 tile[DEPTH * STRIDE];          // queries at first, and then keys and values in turn
shared float floats[TEAMS * SCORE_STRIDE];  // scores, factors and results in turn
shared uvec4 weights[TEAMS * WEIGHT_STRIDE];

Left queries[HEAD_SIZE / MATRIX_K];
Sums sums[HEAD_SIZE / MATRIX_N];

uint subgroup_floats() {
    return gl_SubgroupID * MATRIX_M * SCORE_STRIDE;
}

uint team_floats() {
    return subgroup_floats() + gl_SubgroupInvocationID / LANES * SCORE_STRIDE;
}

uvec4 pack_eight(mat2x4 eight) {
    return uvec4(pack_halves(eight[0]), pack_halves(eight[1]));
}

void load_queries(uint key_head, uint first_query) {
    UNROLLED(batch, CEIL_DIV(TEAMS, DEPTH)) {
        barrier();
        SHARE_OUT(DEPTH * EIGHTS) {
            const uint row = ITEM / EIGHTS, eight = ITEM % EIGHTS;
            const uint at = (query_row(key_head, first_query + batch * DEPTH + row) * EIGHTS + eight) * 2;
            tile[row * STRIDE + eight] = pack_eight(mat2x4(q[at], q[at + 1]));
        }
        barrier();
        const uint row = gl_SubgroupID * MATRIX_M;
        if (row / DEPTH == batch) UNROLLED(i, HEAD_SIZE / MATRIX_K) {
            coopMatLoad(queries[i], tile, row % DEPTH * STRIDE + i * MATRIX_K / 8, STRIDE, ROW_MAJOR);
        }
    }
}

// Keys after `last` are masked. They may hold anything, so `last` is read in their place.
void stage(uint which, uint key_head, uint first_key, uint last) {
    barrier();
    SHARE_OUT(DEPTH * EIGHTS) {
        const uint key = ITEM / EIGHTS, eight = ITEM % EIGHTS, position = min(first_key + key, last);
        const uint at = position * (CACHE_ROW_WORDS / 4) + key_head * EIGHTS + eight;
        if (BYTE_CACHE) tile[key * STRIDE + eight] = pack_eight(read_cache(which, position, key_head, eight));
        else tile[key * STRIDE + eight] = which == KEYS ? key_halves[at] : value_halves[at];
    }
    barrier();
}

void score() {
    UNROLLED(block, DEPTH / MATRIX_N) {
        Sums scores = Sums(0.0);
        UNROLLED(i, HEAD_SIZE / MATRIX_K) {
            Right keys;
            coopMatLoad(keys, tile, block * MATRIX_N * STRIDE + i * MATRIX_K / 8, STRIDE, COLUMN_MAJOR);
            scores = coopMatMulAdd(queries[i], keys, scores);
        }
        coopMatStore(scores, floats, subgroup_floats() + block * MATRIX_N, SCORE_STRIDE, ROW_MAJOR);
    }
    subgroup_barrier();
}

// Turns this lane's scores into weights. Returns the factor by which earlier sums shrink.
float soften(uint first_key, uint position, inout float peak, inout float total) {
    float scores[OWN_KEYS], new_peak = peak;
    UNROLLED(i, OWN_KEYS) {
        const uint key = lane() * OWN_KEYS + i;
        scores[i] = first_key + key <= position ? floats[team_floats() + key] * p.scale : MASKED;
        new_peak = max(new_peak, scores[i]);
    }
    new_peak = team_max(new_peak);
    const float decay = exp2(peak - new_peak);
    peak = new_peak;
    total *= decay;
    const uint row = gl_SubgroupID * MATRIX_M + gl_SubgroupInvocationID / LANES;
    UNROLLED(eight, OWN_KEYS / 8) {
        mat2x4 softened;
        UNROLLED(i, 8) {
            softened[i / 4][i % 4] = exp2(scores[8 * eight + i] - peak);
            total += softened[i / 4][i % 4];
        }
        weights[row * WEIGHT_STRIDE + lane() * OWN_KEYS / 8 + eight] = pack_eight(softened);
    }
    return decay;
}

// Only the driver knows which invocation holds which sum, so the factors become a matrix too.
void scale_rows(float factor) {
    subgroup_barrier();
    UNROLLED(i, MATRIX_N / LANES) floats[team_floats() + lane() + i * LANES] = factor;
    subgroup_barrier();
    Sums factors;
    coopMatLoad(factors, floats, subgroup_floats(), SCORE_STRIDE, ROW_MAJOR);
    UNROLLED(i, HEAD_SIZE / MATRIX_N) sums[i] = sums[i] * factors;
}

void add_values() {
    UNROLLED(block, DEPTH / MATRIX_K) {
        Left left;
        const uint at = gl_SubgroupID * MATRIX_M * WEIGHT_STRIDE + block * MATRIX_K / 8;
        coopMatLoad(left, weights, at, WEIGHT_STRIDE, ROW_MAJOR);
        UNROLLED(i, HEAD_SIZE / MATRIX_N) {
            Right values;
            coopMatLoad(values, tile, block * MATRIX_K * STRIDE + i * MATRIX_N / 8, STRIDE, ROW_MAJOR);
            sums[i] = coopMatMulAdd(left, values, sums[i]);
        }
    }
}

void main() {
    const uint key_head = GROUP_INDEX % KEY_HEADS, first_query = GROUP_INDEX / KEY_HEADS * TEAMS;
    const uint query = first_query + gl_SubgroupID * MATRIX_M + gl_SubgroupInvocationID / LANES;
    const uint last = query_position(first_query + TEAMS - 1);
    load_queries(key_head, first_query);
    UNROLLED(i, HEAD_SIZE / MATRIX_N) sums[i] = Sums(0.0);

    float peak = MASKED, total = 0.0;
    [[dont_unroll]] for (uint key = 0; key <= last; key += DEPTH) {
        stage(KEYS, key_head, key, last);
        score();
        scale_rows(soften(key, query_position(query), peak, total));
        stage(VALUES, key_head, key, last);
        add_values();
    }

    const float factor = 1.0 / team_sum(total);
    UNROLLED(i, HEAD_SIZE / MATRIX_N) {
        subgroup_barrier();
        coopMatStore(sums[i], floats, subgroup_floats(), SCORE_STRIDE, ROW_MAJOR);
        subgroup_barrier();
        if (is_query(query)) for (uint quad = lane(); quad < MATRIX_N / 4; quad += LANES) {
            const uint from = team_floats() + 4 * quad, to = (query_row(key_head, query) * HEAD_SIZE + i * MATRIX_N) / 4;
            results[0].at[to + quad] = factor * vec4(floats[from], floats[from + 1], floats[from + 2], floats[from + 3]);
        }
    }
}
