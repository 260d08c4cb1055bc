// What all matrix products share: which rows a workgroup takes, and what becomes of their sums.
//
// Rows go in pairs, so that one invocation ends up with a gate and its `up`, or with the two
// dimensions that RoPE turns together. A dispatch covers up to three matrices.
//
// Under ROUTING a matrix is a stack of experts, and `tokens` counts slots for picks: one for each, or
// those that group_picks.comp filled. Two modes are the mat-vec kernel's alone. Under BY_LOGITS it
// routes for itself, and under ALL_PICKS it mixes the picks of each of `tokens` tokens. Under BY_HEAD
// each of `rows` tokens picks all EXPERTS heads, and each head has as many slots.
#include "include/rope.glsl"
#include "include/routes.glsl"

const uint STORE = 0, ADD_RESIDUAL = 1, GATE = 2, FILL_HEADS = 3;
const uint ROTATE = 1, TO_CACHE = 2;
const uint DENSE = 0, BY_PICK = 1, BY_EXPERT = 2, BY_LOGITS = 3, ALL_PICKS = 4, BY_HEAD = 5;
const uint BIAS = 1, GAIN = 2;

struct Matrix {
    uint at;          // its first byte in its binding
    uint rows;
    uint first_row;   // the output column of its first row
    uint width;       // of the output
    uint first_tile;
    uint flags;
};

PARAMETERS(
    uint tokens; uint tiles; uint splits; float epsilon; float scale; uint first_expert; uint experts; uint rows;
    Matrix matrices[3];
);
layout(binding = 0) restrict readonly buffer Adjustments { float at[]; } adjustments[3];
INPUT(2, float, residual);
STEP_INPUT(3);
INPUT(4, uvec2, sorted_picks);
OUTPUT(0, float, results);
OUTPUT(0, vec2, partial_sums);
OUTPUT(0, uint, first_words);
OUTPUT(1, uint, second_words);
OUTPUT(2, uint, third_words);
#include "include/step.glsl"

// One workgroup's share of the product.
struct Tile {
    uint index;
    uint matrix;
    Matrix of;
    uint first_pair;
    uint first_token;
    uint split;
    uint expert;  // within the stack
};

// Tokens vary fastest, so that workgroups which run together read the same weights.
Tile tile_of_workgroup() {
    const uint token_tiles = CEIL_DIV(p.tokens, TILE_TOKENS), rest = GROUP_INDEX / token_tiles;
    Tile tile;
    tile.first_token = GROUP_INDEX % token_tiles * TILE_TOKENS;
    tile.index = SPLIT ? rest % p.tiles : rest;
    tile.split = SPLIT ? rest / p.tiles : 0;
    tile.matrix = 0;
    tile.of = p.matrices[0];
    if (OPERATION == FILL_HEADS) {
        [[unroll]] for (uint i = 1; i < 3; i++) {
            if (tile.index >= p.matrices[i].first_tile) tile.matrix = i, tile.of = p.matrices[i];
        }
    }
    tile.first_pair = (tile.index - tile.of.first_tile) * TILE_PAIRS;
    tile.expert = 0;
    if (ROUTING == BY_PICK) tile.expert = expert_of(tile.first_token) - p.first_expert;
    if (ROUTING == BY_EXPERT) tile.expert = min(sorted_picks[tile.first_token].y - p.first_expert, p.experts);
    if (ROUTING == BY_HEAD) tile.expert = tile.first_token / (p.tokens / EXPERTS) - p.first_expert;
    return tile;
}

// Whether its slots are empty, or its expert is in another stack.
bool is_idle(Tile tile) {
    return ROUTING != DENSE && tile.expert >= p.experts;
}

// The row of the output, which is past the end for an empty slot.
uint output_token(Tile tile, uint token) {
    if (ROUTING == BY_HEAD) {
        token += tile.first_token % (p.tokens / EXPERTS);
        return token < p.rows ? token * EXPERTS + tile.expert + p.first_expert : NO_PICK;
    }
    return ROUTING == BY_EXPERT ? sorted_picks[tile.first_token + token].x : tile.first_token + token;
}

// The row of the input. A token past the end reads another one.
uint input_token(Tile tile, uint token) {
    const uint row = output_token(tile, token);
    if (ROUTING == DENSE || ROUTING == ALL_PICKS) return min(row, p.tokens - 1);
    return (row == NO_PICK ? 0 : row) / GROUP;
}

uint partial_index(Tile tile, uint split, uint pair, uint token) {
    return ((split * p.tokens + token) * p.tiles + tile.index) * TILE_PAIRS + pair;
}

// What the caller adds to a pair's sums before `finish`. It has no branch, so that several loads can
// be in flight at once.
vec2 residual_of(Tile tile, uint pair, uint token) {
    if (OPERATION != ADD_RESIDUAL || SPLIT) return vec2(0.0);
    const uvec2 rows = min(2 * (tile.first_pair + pair) + uvec2(0, 1), tile.of.rows - 1);
    const uint at = input_token(tile, token) * tile.of.width + tile.of.first_row;
    return vec2(residual[at + rows.x], residual[at + rows.y]) / p.scale;
}

// Under BIAS or GAIN the third matrix is a table with a row for each expert, or a single row. What is gated has
// its numbers after those of the gates.
float adjustment(Tile tile, uint column) {
    return adjustments[2].at[p.matrices[2].at / 4 + tile.expert * p.matrices[2].width + column];
}

vec2 adjusted(Tile tile, uint row, vec2 sums) {
    if (EXTRAS == 0 || ROUTING == ALL_PICKS) return sums;
    const uint second = OPERATION == GATE ? tile.of.width + row : min(row + 1, tile.of.rows - 1);
    const vec2 both = vec2(adjustment(tile, tile.of.first_row + row), adjustment(tile, tile.of.first_row + second));
    return has_extra(BIAS) ? sums + both : sums * both;
}

void write_word(uint matrix, uint at, uint word) {
    if (matrix == 0) first_words[at] = word;
    else if (matrix == 1) second_words[at] = word;
    else third_words[at] = word;
}

// Writes the sums of a pair of rows. `pair` and `token` count from the start of the tile.
void finish(Tile tile, uint pair, uint token, vec2 sums) {
    const uint row = (tile.first_pair + pair) * (OPERATION == GATE ? 1 : 2), column = tile.of.first_row + row;
    token = output_token(tile, token);
    if (row >= tile.of.rows || token >= p.tokens) return;
    const uint at = token * tile.of.width + column;
    if (!SPLIT) sums = adjusted(tile, row, sums);
    if (SPLIT) {
        partial_sums[partial_index(tile, tile.split, pair, token)] = sums;
    } else if (OPERATION == GATE) {
        results[at] = gated(sums.x, sums.y);
    } else if (OPERATION == FILL_HEADS) {
        if ((tile.of.flags & ROTATE) != 0) sums = rotate(sums, column / 2, token);
        if ((tile.of.flags & TO_CACHE) != 0) {
            write_word(tile.matrix, (cache_row_of(token) * tile.of.width + column) / 2, pack_nearest(sums));
        } else {
            UNROLLED(side, 2) if (row + side < tile.of.rows) write_word(tile.matrix, at + side, floatBitsToUint(sums[side]));
        }
    } else {
        results[at] = sums.x * p.scale;
        if (row + 1 < tile.of.rows) results[at + 1] = sums.y * p.scale;
    }
}

#ifdef QUANTISED  // defined, as 0 or 1, in every kernel that reads weights
#include "include/weights.glsl"

uint expert_offset(Tile tile) {
    return tile.expert * tile.of.rows * ROW_BYTES;
}

// One side of a pair. A row past the end reads the last one, and `finish` drops its sum.
// A gate's `side` picks a binding, and so must be the same throughout a subgroup.
Unit load_pair_unit(Tile tile, uint pair, uint side, uint unit) {
    pair += tile.first_pair;
    if (OPERATION == GATE) {
        const uint matrix_at = side == 0 ? p.matrices[0].at : p.matrices[1].at;
        return load_unit(side, matrix_at + expert_offset(tile) + min(pair, tile.of.rows - 1) * ROW_BYTES, unit);
    }
    const bool rotary = OPERATION == FILL_HEADS && (tile.of.flags & ROTATE) != 0;
    const uint row = min(rotary ? rotary_column(pair, side) : 2 * pair + side, tile.of.rows - 1);
    return load_unit(tile.matrix, tile.of.at + expert_offset(tile) + row * ROW_BYTES, unit);
}

// The first unit that this workgroup sums, and the one after its last.
uvec2 units_of(Tile tile) {
    if (!SPLIT) return uvec2(0, UNITS);
    const uint share = CEIL_DIV(UNITS, p.splits * DEPTH) * DEPTH;
    return min(uvec2(tile.split, tile.split + 1) * share, UNITS);
}
#endif
