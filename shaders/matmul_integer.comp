// Quantised weights times many tokens, by packed 8-bit dot products.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "include/common.glsl"
#include "include/product.glsl"
#include "include/register_tile.glsl"
#include "include/byte_product.glsl"

// By the run within a block, and last by block and then pair or token. An invocation so reads all of a
// block at constant offsets from one address.
shared uvec4 weight_quants[2][2][2 * TILE_PAIRS];
shared vec2 weight_factors[2][2][2 * TILE_PAIRS];
shared uvec4 input_quants[2][2 * TILE_TOKENS];
shared vec4 input_factors[2 * TILE_TOKENS];

void put_weights(uint run, uint pair, uint side, uvec4 quants, vec2 factors) {
    weight_quants[run % 2][side][run / 2 * TILE_PAIRS + pair] = quants;
    weight_factors[run % 2][side][run / 2 * TILE_PAIRS + pair] = factors;
}

void put_inputs(uint run, uint token, uvec4 quants) {
    input_quants[run % 2][run / 2 * TILE_TOKENS + token] = quants;
}

void put_input_factors(uint block, uint token, vec4 factors) {
    input_factors[block * TILE_TOKENS + token] = factors;
}

int add_run(int sum, uvec4 weights, uvec4 inputs) {
    UNROLLED(quad, 4) sum += dotPacked4x8EXT(int(weights[quad]), int(inputs[quad]));
    return sum;
}

void add_block(uint block) {
    const uint first_pair = block * TILE_PAIRS + own_pair(0), first_token = block * TILE_TOKENS + own_token(0);
    uvec4 quants[TOKENS][2];
    vec4 factors[TOKENS];
    UNROLLED(token, TOKENS) {
        UNROLLED(run, 2) quants[token][run] = input_quants[run][first_token + token * DOWN];
        factors[token] = input_factors[first_token + token * DOWN];
    }
    UNROLLED(pair, PAIRS) UNROLLED(side, 2) {
        uvec4 weights[2];
        UNROLLED(run, 2) weights[run] = weight_quants[run][side][first_pair + pair * ACROSS];
        const vec2 early = weight_factors[0][side][first_pair + pair * ACROSS];
#if FINE_SCALES
        const vec2 late = weight_factors[1][side][first_pair + pair * ACROSS];
#endif
        UNROLLED(token, TOKENS) {
            const int first_run = add_run(0, weights[0], quants[token][0]);
            float sum = sums[pair][token][side];
#if FINE_SCALES
            const float scaled = fma(late.x, float(add_run(0, weights[1], quants[token][1])), early.x * float(first_run));
            if (MINIMA) sum = fma(late.y, factors[token].w, fma(early.y, factors[token].z, sum));
#else
            const float scaled = early.x * float(add_run(first_run, weights[1], quants[token][1]));
            if (MINIMA) sum = fma(early.y, factors[token].y, sum);
#endif
            sums[pair][token][side] = fma(scaled, factors[token].x, sum);
        }
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    start_sums(tile);
    [[dont_unroll]] for (uint unit = units.x; unit < units.y; unit += 2) {
        stage(tile, unit);
        barrier();
        [[dont_unroll]] for (uint block = 0; block < 2; block++) add_block(block);
        barrier();
    }
    finish_sums(tile);
}
