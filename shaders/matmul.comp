// Weights times many tokens, in f32. A workgroup decodes one unit of each of its rows into shared
// memory, where all its tokens use it.
#version 450
#include "include/common.glsl"
#include "include/product.glsl"
#include "include/register_tile.glsl"

INPUT(0, vec4, x);

shared vec4 tile_weights[8][2][TILE_PAIRS];
shared vec4 tile_inputs[8][TILE_TOKENS + 1];  // padded, so that a token's quads fall in different banks

void stage(Tile tile, uint unit) {
    SHARE_OUT(2 * TILE_PAIRS) {
        const uint pair = ITEM % TILE_PAIRS, side = ITEM / TILE_PAIRS;
        // This kernel knows nothing of subgroups, so a gate's side has to be a constant.
        Unit loaded;
        if (OPERATION != GATE) loaded = load_pair_unit(tile, pair, side, unit);
        else if (side == 0) loaded = load_pair_unit(tile, pair, 0, unit);
        else loaded = load_pair_unit(tile, pair, 1, unit);
        UNROLLED(quad, 8) tile_weights[quad][side][pair] = unit_weights(loaded, quad / 4, quad % 4);
    }
    SHARE_OUT(8 * TILE_TOKENS) {
        const uint quad = ITEM % 8, token = ITEM / 8, column = run_column(unit, quad / 4) + quad % 4 * 4;
        const uint at = input_token(tile, token) * (COLUMNS / 4) + column / 4;
        tile_inputs[quad][token] = past_row_end(column) ? vec4(0.0) : x[at];
    }
}

void main() {
    const Tile tile = tile_of_workgroup();
    if (is_idle(tile)) return;
    prepare_format();
    const uvec2 units = units_of(tile);
    start_sums(tile);
    [[dont_unroll]] for (uint unit = units.x; unit < units.y; unit++) {
        stage(tile, unit);
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < 8; quad++) {
            vec4 inputs[TOKENS];
            UNROLLED(token, TOKENS) inputs[token] = tile_inputs[quad][own_token(token)];
            UNROLLED(pair, PAIRS) UNROLLED(side, 2) {
                const vec4 weights = tile_weights[quad][side][own_pair(pair)];
                UNROLLED(token, TOKENS) sums[pair][token][side] = add_dot(sums[pair][token][side], weights, inputs[token]);
            }
        }
        barrier();
    }
    finish_sums(tile);
}
