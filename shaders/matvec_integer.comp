// Quantised weights times a few tokens, by packed 8-bit dot products. to_bytes.comp made the input.
//
// Teams walk along their rows as in matvec.comp. With several tokens that kernel loads more input than
// weights, and converts every weight. This one loads a third as much, and converts only sums.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/product.glsl"
#include "include/team_product.glsl"

INPUT(0, uvec4, x_quants);
INPUT(1, vec4, x_factors);

uint first_blocks[TOKENS];

int add_run(int sum, uvec4 weights, uvec4 inputs) {
    UNROLLED(quad, 4) sum += dotPacked4x8EXT(int(weights[quad]), int(inputs[quad]));
    return sum;
}

void add_scaled(inout float sum, Unit unit, uint run, int product, float input_scale, float input_sum) {
    sum = fma(unit.scale[run] * float(product), input_scale, sum);
    if (!SIGNED_QUANTS) sum = fma(unit.offset[run], input_sum, sum);
}

// A unit is one block of the input, and has one scale.
void add_block(Unit units[ROWS], uint unit, uint token) {
    const uint block = first_blocks[token] + unit;
    const uvec4 early = x_quants[2 * block], late = x_quants[2 * block + 1];
    const vec2 factors = x_factors[block].xy;
    UNROLLED(row, ROWS) {
        const int product = add_run(add_run(0, units[row].quants[0], early), units[row].quants[1], late);
        add_scaled(sums[row][token], units[row], 0, product, factors.x, factors.y);
    }
}

void add_runs(Unit units[ROWS], uint unit, uint token) {
    UNROLLED(run, 2) {
        const uint column = run_column(unit, run), block = first_blocks[token] + column / 32, late = column / 16 % 2;
        const uvec4 inputs = x_quants[2 * block + late];
        const vec4 factors = x_factors[block];
        UNROLLED(row, ROWS) {
            const int product = add_run(0, units[row].quants[run], inputs);
            add_scaled(sums[row][token], units[row], run, product, factors.x, late == 0 ? factors.z : factors.w);
        }
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    float ones[TOKENS];
    UNROLLED(token, TOKENS) {
        first_blocks[token] = input_token(tile, token) * UNITS;
        ones[token] = 1.0;
        UNROLLED(row, ROWS) sums[row][token] = 0.0;
    }
    [[dont_unroll]] for (uint unit = lane(); unit < UNITS; unit += LANES) {
        Unit units[ROWS];
        UNROLLED(row, ROWS) units[row] = load_pair_unit(tile, team() * PAIRS + row / 2, row % 2, unit);
        UNROLLED(token, TOKENS) {
            if (FINE_SCALES == 0 && run_column(0, 1) == 16) add_block(units, unit, token);
            else add_runs(units, unit, token);
        }
    }
    finish_teams(tile, ones);
}
