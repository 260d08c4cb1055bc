// Adds up a product that was split along its rows' length, in a fixed order, and finishes it.
// TILE_TOKENS is 1 here.
#version 450
#include "include/common.glsl"
#include "include/product.glsl"

INPUT(0, vec2, partials);

void main() {
    const Tile tile = tile_of_workgroup();
    SHARE_OUT(TILE_PAIRS) {
        vec2 sums = residual_of(tile, ITEM, 0);
        for (uint split = 0; split < p.splits; split++) {
            sums += partials[partial_index(tile, split, ITEM, tile.first_token)];
        }
        finish(tile, ITEM, 0, sums);
    }
}
