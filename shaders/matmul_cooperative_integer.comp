// Quantised weights times many tokens, on matrix units that multiply bytes. It serves the formats that
// have one scale a block.
#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "include/common.glsl"
#include "include/cooperative.glsl"
#include "include/product.glsl"
#include "include/matrix_tile.glsl"
#include "include/byte_product.glsl"

#define LeftBytes coopmat<int8_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define RightBytes coopmat<int8_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define IntegerSums coopmat<int, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const uint STRIDE = 10;  // a step, and padding against bank conflicts
const uint ROWS = 2 * TILE_PAIRS;

shared uvec2 tile_weights[ROWS * STRIDE];
shared uvec2 tile_inputs[TILE_TOKENS * STRIDE];
// Of each block. Loaded with a stride of zero, they fill every column, or every row, of a matrix.
shared float weight_scales[2 * ROWS], weight_offsets[2 * ROWS];
shared float input_scales[2 * TILE_TOKENS], input_totals[2 * TILE_TOKENS];

float token_scale(Tile tile, uint token) {
    return 1.0;
}

void put_weights(uint run, uint pair, uint side, uvec4 quants, vec2 factors) {
    const uint row = 2 * pair + side;
    tile_weights[row * STRIDE + 2 * run] = quants.xy;
    tile_weights[row * STRIDE + 2 * run + 1] = quants.zw;
    if (run % 2 != 0) return;
    weight_scales[run / 2 * ROWS + row] = factors.x;
    if (MINIMA) weight_offsets[run / 2 * ROWS + row] = factors.y;
}

void put_inputs(uint run, uint token, uvec4 quants) {
    tile_inputs[token * STRIDE + 2 * run] = quants.xy;
    tile_inputs[token * STRIDE + 2 * run + 1] = quants.zw;
}

void put_input_factors(uint block, uint token, vec4 factors) {
    input_scales[block * TILE_TOKENS + token] = factors.x;
    if (MINIMA) input_totals[block * TILE_TOKENS + token] = factors.y;
}

void add_block(uint block) {
    const uint PARTS = 32 / MATRIX_K;
    RightBytes inputs[TOKEN_BLOCKS * PARTS];
    Sums token_scales[TOKEN_BLOCKS], token_totals[TOKEN_BLOCKS];
    UNROLLED(token, TOKEN_BLOCKS) {
        UNROLLED(part, PARTS) {
            const uint at = block_token(token) * STRIDE + 4 * block + part * (MATRIX_K / 8);
            coopMatLoad(inputs[token * PARTS + part], tile_inputs, at, STRIDE, COLUMN_MAJOR);
        }
        coopMatLoad(token_scales[token], input_scales, block * TILE_TOKENS + block_token(token), 0, ROW_MAJOR);
        if (MINIMA) coopMatLoad(token_totals[token], input_totals, block * TILE_TOKENS + block_token(token), 0, ROW_MAJOR);
    }
    UNROLLED(row, ROW_BLOCKS) {
        LeftBytes weights[PARTS];
        UNROLLED(part, PARTS) {
            coopMatLoad(weights[part], tile_weights, block_row(row) * STRIDE + 4 * block + part * (MATRIX_K / 8), STRIDE, ROW_MAJOR);
        }
        Sums scales, offsets;
        coopMatLoad(scales, weight_scales, block * ROWS + block_row(row), 0, COLUMN_MAJOR);
        if (MINIMA) coopMatLoad(offsets, weight_offsets, block * ROWS + block_row(row), 0, COLUMN_MAJOR);
        UNROLLED(token, TOKEN_BLOCKS) {
            IntegerSums raw = IntegerSums(0);
            UNROLLED(part, PARTS) raw = coopMatMulAdd(weights[part], inputs[token * PARTS + part], raw);
            sums[row * TOKEN_BLOCKS + token] += Sums(raw) * scales * token_scales[token];
            if (MINIMA) sums[row * TOKEN_BLOCKS + token] += offsets * token_totals[token];
        }
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    start_sums();
    [[dont_unroll]] for (uint unit = units.x; unit < units.y; unit += 2) {
        stage(tile, unit);
        barrier();
        [[dont_unroll]] for (uint block = 0; block < 2; block++) add_block(block);
        barrier();
    }
    finish_sums(tile);
}
