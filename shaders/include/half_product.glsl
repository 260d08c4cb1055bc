// Weights times many tokens, on matrix units that multiply f16. to_halves.comp made the input.
//
// A step takes one unit of each row through shared memory. The next step's words are loaded into
// registers before this one multiplies, so that nothing waits for memory.
#include "include/common.glsl"
#include "include/cooperative.glsl"

const uint WEIGHT_ROUNDS = CEIL_DIV(2 * TILE_PAIRS, WORKGROUP), INPUT_ROUNDS = CEIL_DIV(4 * TILE_TOKENS, WORKGROUP);
#define UNITS_AHEAD WEIGHT_ROUNDS
#include "include/product.glsl"
#include "include/matrix_tile.glsl"

INPUT(0, uvec4, x_halves);
INPUT(1, float, x_scales);

const uint STRIDE = 5;  // a unit, and padding against bank conflicts

shared uvec4 tile_weights[2 * TILE_PAIRS * STRIDE];
shared uvec4 tile_inputs[TILE_TOKENS * STRIDE];

uint input_starts[INPUT_ROUNDS];
uvec4 fetched_inputs[INPUT_ROUNDS];

#if HALF_SUMS
// Sums stay in f16 for this many units, and are then added to those in f32. Each addition in f16 rounds,
// so a longer run would cost accuracy, and a shorter one time.
const uint RUN_UNITS = 4;
#define RunSums coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
RunSums run_sums[BLOCKS];
#else
#define run_sums sums
#endif

float token_scale(Tile tile, uint token) {
    return x_scales[input_token(tile, token)];
}

// Rows are shared out by whole subgroups, all gates before all `up`s, so that a subgroup reads one binding.
uint subgroup_item(uint round_) {
    return round_ * WORKGROUP + gl_SubgroupID * SUBGROUP;
}

#define SHARE_OUT_ROWS UNROLLED(round_, WEIGHT_ROUNDS) if (2 * TILE_PAIRS >= WORKGROUP || subgroup_item(round_) < 2 * TILE_PAIRS)
#define OWN_PAIR (subgroup_item(round_) % TILE_PAIRS + gl_SubgroupInvocationID)
#define OWN_SIDE (subgroup_item(round_) / TILE_PAIRS)

void fetch(Tile tile, uint unit) {
    start_fetch();
    SHARE_OUT_ROWS load_pair_unit(tile, OWN_PAIR, OWN_SIDE, unit);
    SHARE_OUT(4 * TILE_TOKENS) fetched_inputs[round_] = x_halves[input_starts[round_] + run_column(unit, 0) / 8];
}

void stage(Tile tile, uint unit) {
    start_decode();
    SHARE_OUT_ROWS {
        const Unit loaded = load_pair_unit(tile, OWN_PAIR, OWN_SIDE, unit);
        UNROLLED(eight, 4) {
            const uint run = eight / 2, quad = eight % 2 * 2;
            const uvec2 low = pack_halves(unit_weights(loaded, run, quad));
            const uvec2 high = pack_halves(unit_weights(loaded, run, quad + 1));
            tile_weights[(2 * OWN_PAIR + OWN_SIDE) * STRIDE + eight] = uvec4(low, high);
        }
    }
    SHARE_OUT(4 * TILE_TOKENS) tile_inputs[ITEM / 4 * STRIDE + ITEM % 4] = fetched_inputs[round_];
}

void multiply() {
    UNROLLED(part, 32 / MATRIX_K) {
        const uint eight = part * (MATRIX_K / 8);
        Right inputs[TOKEN_BLOCKS];
        UNROLLED(token, TOKEN_BLOCKS) {
            coopMatLoad(inputs[token], tile_inputs, block_token(token) * STRIDE + eight, STRIDE, COLUMN_MAJOR);
        }
        UNROLLED(row, ROW_BLOCKS) {
            Left weights;
            coopMatLoad(weights, tile_weights, block_row(row) * STRIDE + eight, STRIDE, ROW_MAJOR);
            UNROLLED(token, TOKEN_BLOCKS) {
                const uint block = row * TOKEN_BLOCKS + token;
                run_sums[block] = coopMatMulAdd(weights, inputs[token], run_sums[block]);
            }
        }
    }
}

// The first of these units has been staged, and afterwards the one at `end` has. Words are fetched and
// staged in one turn of the loop: AMD's compiler moves a load that only the next turn uses to this one's end.
void add_units(Tile tile, uint first, uint end) {
    [[dont_unroll]] for (uint unit = first; unit < end; unit++) {
        const uint next = min(unit + 1, UNITS - 1);
        fetch(tile, next);
        barrier();
        multiply();
        barrier();
        stage(tile, next);
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    SHARE_OUT(4 * TILE_TOKENS) {
        const uint eight = ITEM % 4;
        input_starts[round_] = input_token(tile, ITEM / 4) * (UNITS * 4) + run_column(0, eight / 2) / 8 + eight % 2;
    }
    start_sums();
    fetch(tile, min(units.x, UNITS - 1));
    stage(tile, min(units.x, UNITS - 1));
#if HALF_SUMS
    [[dont_unroll]] for (uint first = units.x; first < units.y; first += RUN_UNITS) {
        UNROLLED(block, BLOCKS) run_sums[block] = RunSums(0.0);
        add_units(tile, first, min(first + RUN_UNITS, units.y));
        UNROLLED(block, BLOCKS) sums[block] += Sums(run_sums[block]);
    }
#else
    add_units(tile, units.x, units.y);
#endif
    finish_sums(tile);
}
