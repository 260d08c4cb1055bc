// Quantised weights times many tokens, by packed 8-bit dot products. to_bytes.comp made the input.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "include/common.glsl"
#include "include/product.glsl"
#include "include/register_tile.glsl"

INPUT(0, uvec4, x_quants);
INPUT(1, vec2, x_factors);

const uint RUNS = 2 * DEPTH;

shared uvec4 weight_quants[RUNS][2][TILE_PAIRS];
shared vec2 weight_factors[RUNS][2][TILE_PAIRS];  // scale and offset
shared uvec4 input_quants[RUNS][TILE_TOKENS];
shared vec2 input_factors[RUNS][TILE_TOKENS];  // scale and sum

// Stages DEPTH units. One past the end repeats the last, with inputs that count for nothing.
void stage(Tile tile, uint first_unit) {
    SHARE_OUT(2 * TILE_PAIRS * DEPTH) {
        const uint pair = ITEM % TILE_PAIRS, side = ITEM / TILE_PAIRS % 2, unit = ITEM / (2 * TILE_PAIRS);
        const Unit loaded = load_pair_unit(tile, pair, side, min(first_unit + unit, UNITS - 1));
        UNROLLED(run, 2) {
            weight_quants[2 * unit + run][side][pair] = loaded.quants[run];
            weight_factors[2 * unit + run][side][pair] = vec2(loaded.scale[run], loaded.offset[run]);
        }
    }
    SHARE_OUT(RUNS * TILE_TOKENS) {
        const uint run = ITEM % RUNS, token = ITEM / RUNS, unit = first_unit + run / 2;
        const uint at = input_token(tile, token) * (COLUMNS / 16) + run_column(min(unit, UNITS - 1), run % 2) / 16;
        input_quants[run][token] = x_quants[at];
        input_factors[run][token] = unit < UNITS ? x_factors[at] : vec2(0.0);
    }
}

void add_run(uint run) {
    ivec4 quants[TOKENS];
    vec2 factors[TOKENS];
    UNROLLED(token, TOKENS) {
        quants[token] = ivec4(input_quants[run][own_token(token)]);
        factors[token] = input_factors[run][own_token(token)];
    }
    UNROLLED(pair, PAIRS) UNROLLED(side, 2) {
        const ivec4 weights = ivec4(weight_quants[run][side][own_pair(pair)]);
        const vec2 scale = weight_factors[run][side][own_pair(pair)];
        UNROLLED(token, TOKENS) {
            int raw = 0;
            UNROLLED(quad, 4) raw += dotPacked4x8EXT(weights[quad], quants[token][quad]);
            const float sum = fma(scale.x * factors[token].x, float(raw), sums[pair][token][side]);
            sums[pair][token][side] = SIGNED_QUANTS ? sum : fma(scale.y, factors[token].y, sum);
        }
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    start_sums(tile);
    [[dont_unroll]] for (uint unit = units.x; unit < units.y; unit += DEPTH) {
        stage(tile, unit);
        barrier();
        [[dont_unroll]] for (uint run = 0; run < RUNS; run++) add_run(run);
        barrier();
    }
    finish_sums(tile);
}
