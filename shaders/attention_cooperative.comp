// Causal flash attention for prompts, on matrix units. Each subgroup holds MATRIX_M queries, a team
// for each, and the workgroup shares tiles of DEPTH keys.
//
// Registers hold sums for 128 dimensions. Wider values are cut into slices, whose workgroups each compute the scores.
#version 450
#include "include/common.glsl"
#include "include/cooperative.glsl"
#include "include/team.glsl"
#include "include/attention.glsl"

// Rows are padded against bank conflicts.
const uint STRIDE = EIGHTS + 1, SCORE_STRIDE = DEPTH / 4 + 1, WEIGHT_STRIDE = DEPTH / 8 + 1;
const uint SLICE = VALUE_SIZE < 128 ? VALUE_SIZE : 128, SLICES = VALUE_SIZE / SLICE;
const uint OWN_KEYS = DEPTH / LANES;
const uint TILE_SIZE = DEPTH * EIGHTS + (DEPTH > SLICE ? DEPTH : SLICE);

shared uvec4 queries[TEAMS * STRIDE];       // in registers they would spill
shared uvec4 tile[TILE_SIZE];               // keys and values in turn
shared vec4 floats[TEAMS * SCORE_STRIDE];   // scores, factors and results in turn
shared uvec4 weights[TEAMS * WEIGHT_STRIDE];

Sums sums[SLICE / MATRIX_N];
uint first_dimension;

uint subgroup_floats() {
    return gl_SubgroupID * MATRIX_M * SCORE_STRIDE;
}

uint team_floats() {
    return subgroup_floats() + gl_SubgroupInvocationID / LANES * SCORE_STRIDE;
}

uvec4 pack_eight(mat2x4 eight) {
    return uvec4(pack_halves(eight[0]), pack_halves(eight[1]));
}

void stage_queries(uint key_head, uint first_query) {
    SHARE_OUT(TEAMS * EIGHTS) {
        const uint row = ITEM / EIGHTS, eight = ITEM % EIGHTS;
        const uint at = (query_row(key_head, first_query + row) * EIGHTS + eight) * 2;
        queries[row * STRIDE + eight] = pack_eight(mat2x4(q[at], q[at + 1]));
    }
}

// Keys after `last` are masked. They may hold anything, so `last` is read in their place.
uvec4 read_halves(uint which, uint key, uint last, uint key_head, uint eight) {
    if (QUANTISED_CACHE) return pack_eight(read_cache(which, min(key, last), key_head, eight));
    const uint at = cached_row(min(key, last)) * (CACHE_ROW_WORDS / 4) + key_head * EIGHTS + eight;
    return which == KEYS ? key_halves[at] : value_halves[at];
}

void stage_keys(uint key_head, uint first_key, uint last) {
    barrier();
    SHARE_OUT(DEPTH * EIGHTS) {
        const uint key = ITEM / EIGHTS, eight = ITEM % EIGHTS;
        tile[key * STRIDE + eight] = read_halves(KEYS, first_key + key, last, key_head, eight);
    }
    barrier();
}

// Transposed, a row for each dimension: otherwise AMD's matrices load one half at a time.
void stage_values(uint key_head, uint first_key, uint last) {
    barrier();
    SHARE_OUT(DEPTH / 2 * SLICE / 8) {
        const uint pair = ITEM % (DEPTH / 2), eight = ITEM / (DEPTH / 2);
        const uvec4 even = read_halves(VALUES, first_key + 2 * pair, last, key_head, first_dimension / 8 + eight);
        const uvec4 odd = read_halves(VALUES, first_key + 2 * pair + 1, last, key_head, first_dimension / 8 + eight);
        const uvec4 low = even & 0xffffu | odd << 16, high = even >> 16 | odd & 0xffff0000u;
        UNROLLED(i, 8) tile[(8 * eight + i) * WEIGHT_STRIDE + pair / 4][pair % 4] = (i % 2 == 0 ? low : high)[i / 2];
    }
    barrier();
}

void score() {
    Sums scores[DEPTH / MATRIX_N];
    UNROLLED(block, DEPTH / MATRIX_N) scores[block] = Sums(0.0);
    [[dont_unroll]] for (uint eight = 0; eight < EIGHTS; eight += MATRIX_K / 8) {
        Left own;
        coopMatLoad(own, queries, gl_SubgroupID * MATRIX_M * STRIDE + eight, STRIDE, ROW_MAJOR);
        UNROLLED(block, DEPTH / MATRIX_N) {
            Right keys;
            coopMatLoad(keys, tile, block * MATRIX_N * STRIDE + eight, STRIDE, COLUMN_MAJOR);
            scores[block] = coopMatMulAdd(own, keys, scores[block]);
        }
    }
    UNROLLED(block, DEPTH / MATRIX_N) {
        coopMatStore(scores[block], floats, subgroup_floats() + block * MATRIX_N / 4, SCORE_STRIDE, ROW_MAJOR);
    }
    subgroup_barrier();
}

// Turns this lane's scores into weights. Returns the factor by which earlier sums shrink.
float soften(uint first_key, uint position, inout float peak, inout float total) {
    const int visible = int(position + 1 - first_key - lane() * OWN_KEYS);
    const int hidden = int(first_seen(position) - first_key - lane() * OWN_KEYS);
    vec4 scores[OWN_KEYS / 4];
    float new_peak = peak;
    UNROLLED(i, OWN_KEYS / 4) {
        vec4 raw = floats[team_floats() + lane() * (OWN_KEYS / 4) + i] * score_scale(position);
        UNROLLED(key, 4) raw[key] = capped(raw[key]);
        const ivec4 keys = ivec4(0, 1, 2, 3) + int(4 * i);
        scores[i] = mix(vec4(MASKED), raw, lessThan(keys, ivec4(visible)));
        if (WINDOW != 0) scores[i] = mix(scores[i], vec4(MASKED), lessThan(keys, ivec4(hidden)));
        new_peak = max(new_peak, largest(scores[i]));
    }
    new_peak = team_max(new_peak);
    const float decay = exp2(peak - new_peak);
    peak = new_peak;
    total *= decay;
    const uint row = gl_SubgroupID * MATRIX_M + gl_SubgroupInvocationID / LANES;
    UNROLLED(eight, OWN_KEYS / 8) {
        const mat2x4 softened = mat2x4(exp2(scores[2 * eight] - peak), exp2(scores[2 * eight + 1] - peak));
        total += dot(softened[0] + softened[1], vec4(1.0));
        weights[row * WEIGHT_STRIDE + lane() * OWN_KEYS / 8 + eight] = pack_eight(softened);
    }
    return decay;
}

// Only the driver knows which invocation holds which sum, so the factors become a matrix too.
void scale_rows(float factor) {
    subgroup_barrier();
    for (uint quad = lane(); quad < MATRIX_N / 4; quad += LANES) floats[team_floats() + quad] = vec4(factor);
    subgroup_barrier();
    Sums factors;
    coopMatLoad(factors, floats, subgroup_floats(), SCORE_STRIDE, ROW_MAJOR);
    UNROLLED(i, SLICE / MATRIX_N) sums[i] = sums[i] * factors;
}

void add_values() {
    [[dont_unroll]] for (uint block = 0; block < DEPTH / MATRIX_K; block++) {
        Left left;
        const uint at = gl_SubgroupID * MATRIX_M * WEIGHT_STRIDE + block * MATRIX_K / 8;
        coopMatLoad(left, weights, at, WEIGHT_STRIDE, ROW_MAJOR);
        UNROLLED(i, SLICE / MATRIX_N) {
            Right values;
            coopMatLoad(values, tile, i * MATRIX_N * WEIGHT_STRIDE + block * MATRIX_K / 8, WEIGHT_STRIDE, COLUMN_MAJOR);
            sums[i] = coopMatMulAdd(left, values, sums[i]);
        }
    }
}

void main() {
    find_span();
    first_dimension = span_group % SLICES * SLICE;
    const uint key_head = span_group / SLICES % KEY_HEADS, first_query = span_group / SLICES / KEY_HEADS * TEAMS;
    const uint query = first_query + gl_SubgroupID * MATRIX_M + gl_SubgroupInvocationID / LANES;
    const uint last = query_position(first_query + TEAMS - 1);
    stage_queries(key_head, first_query);
    UNROLLED(i, SLICE / MATRIX_N) sums[i] = Sums(0.0);

    float peak = has_extra(SINKS) ? sink_score(key_head, query) : MASKED, total = float(has_extra(SINKS) && lane() == 0);
    [[dont_unroll]] for (uint key = first_seen(query_position(first_query)); key <= last; key += DEPTH) {
        stage_keys(key_head, key, last);
        score();
        scale_rows(soften(key, query_position(query), peak, total));
        stage_values(key_head, key, last);
        add_values();
    }

    const float factor = 1.0 / team_sum(total);
    UNROLLED(i, SLICE / MATRIX_N) {
        subgroup_barrier();
        coopMatStore(sums[i], floats, subgroup_floats(), SCORE_STRIDE, ROW_MAJOR);
        subgroup_barrier();
        const uint first = query_row(key_head, query) * VALUE_SIZE + first_dimension + i * MATRIX_N;
        if (is_query(query)) for (uint quad = lane(); quad < MATRIX_N / 4; quad += LANES) {
            results[first / 4 + quad] = factor * floats[team_floats() + quad];
        }
    }
}
