// Weights times many tokens, on matrix units. to_halves.comp made the input.
// Each subgroup sums PAIRS pairs of rows by TOKENS tokens of the workgroup's tile.
#version 450
#include "include/common.glsl"
#include "include/cooperative.glsl"
#include "include/product.glsl"

INPUT(0, uvec4, x_halves);
INPUT(1, float, x_scales);

const uint STRIDE = 5;  // a unit, and padding against bank conflicts
const uint ROW_BLOCKS = 2 * PAIRS / MATRIX_M, TOKEN_BLOCKS = TOKENS / MATRIX_N, BLOCKS = ROW_BLOCKS * TOKEN_BLOCKS;

shared uvec4 tile_weights[2 * TILE_PAIRS * STRIDE];
shared uvec4 tile_inputs[TILE_TOKENS * STRIDE];
shared float finished[SUBGROUP_COUNT * MATRIX_M * MATRIX_N];

Sums sums[BLOCKS];

void stage(Tile tile, uint unit) {
    SHARE_OUT(2 * TILE_PAIRS) {
        const uint pair = ITEM % TILE_PAIRS, side = ITEM / TILE_PAIRS;
        const Unit loaded = load_pair_unit(tile, pair, side, unit);
        UNROLLED(eight, 4) {
            const uint run = eight / 2, quad = eight % 2 * 2;
            const uvec2 low = pack_halves(unit_weights(loaded, run, quad));
            const uvec2 high = pack_halves(unit_weights(loaded, run, quad + 1));
            tile_weights[(2 * pair + side) * STRIDE + eight] = uvec4(low, high);
        }
    }
    SHARE_OUT(4 * TILE_TOKENS) {
        const uint eight = ITEM % 4, token = ITEM / 4, column = run_column(unit, eight / 2) + eight % 2 * 8;
        tile_inputs[token * STRIDE + eight] = x_halves[input_token(tile, token) * (UNITS * 4) + column / 8];
    }
}

// Only the driver knows which invocation holds which sum, so they go through shared memory. The
// block is picked by constant indices: a computed one would put all the sums in scratch memory.
void finish_block(Tile tile, uint block, uint first_pair, uint first_token) {
    const uint own = gl_SubgroupID * MATRIX_M * MATRIX_N;
    UNROLLED(i, BLOCKS) if (i == block) coopMatStore(sums[i], finished, own, MATRIX_M, COLUMN_MAJOR);
    subgroup_barrier();
    first_pair += block / TOKEN_BLOCKS * (MATRIX_M / 2);
    first_token += block % TOKEN_BLOCKS * MATRIX_N;
    UNROLLED(round_, CEIL_DIV(MATRIX_M * MATRIX_N / 2, SUBGROUP)) {
        const uint i = round_ * SUBGROUP + gl_SubgroupInvocationID;
        const uint pair = first_pair + i % (MATRIX_M / 2), token = first_token + i / (MATRIX_M / 2);
        if (i >= MATRIX_M * MATRIX_N / 2) continue;
        const vec2 both = vec2(finished[own + 2 * i], finished[own + 2 * i + 1]);
        finish(tile, pair, token, both * x_scales[input_token(tile, token)] + residual_of(tile, pair, token));
    }
    subgroup_barrier();
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    const uint first_pair = gl_SubgroupID % (TILE_PAIRS / PAIRS) * PAIRS;
    const uint first_token = gl_SubgroupID / (TILE_PAIRS / PAIRS) * TOKENS;
    UNROLLED(block, BLOCKS) sums[block] = Sums(0.0);

    [[dont_unroll]] for (uint unit = units.x; unit < units.y; unit++) {
        stage(tile, unit);
        barrier();
        [[dont_unroll]] for (uint eight = 0; eight < 4; eight += MATRIX_K / 8) {
            Right inputs[TOKEN_BLOCKS];
            UNROLLED(token, TOKEN_BLOCKS) {
                const uint at = (first_token + token * MATRIX_N) * STRIDE + eight;
                coopMatLoad(inputs[token], tile_inputs, at, STRIDE, COLUMN_MAJOR);
            }
            UNROLLED(row, ROW_BLOCKS) {
                Left weights;
                coopMatLoad(weights, tile_weights, (2 * first_pair + row * MATRIX_M) * STRIDE + eight, STRIDE, ROW_MAJOR);
                UNROLLED(token, TOKEN_BLOCKS) {
                    const uint block = row * TOKEN_BLOCKS + token;
                    sums[block] = coopMatMulAdd(weights, inputs[token], sums[block]);
                }
            }
        }
        barrier();
    }

    [[dont_unroll]] for (uint block = 0; block < BLOCKS; block++) finish_block(tile, block, first_pair, first_token);
}
