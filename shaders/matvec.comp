// Weights times a few tokens, straight from memory into registers.
//
// A team of LANES invocations walks along PAIRS pairs of rows, neighbours taking neighbouring units.
// An RMS norm of the input comes almost free: its factor is applied to the finished sums.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"
#include "include/vector.glsl"
#include "include/product.glsl"
#include "include/router.glsl"
#include "include/team_product.glsl"

INPUT(0, vec4, x);

const bool NORMED = VECTOR_FORMAT != NO_VECTOR;

float squares[TOKENS];
uint input_starts[TOKENS];

vec4 read_input(uint token, uint column) {
    if (past_row_end(column)) return vec4(0.0);
    const vec4 quad = x[input_starts[token] + column / 4];
    if (!NORMED) return quad;
    squares[token] = add_dot(squares[token], quad, quad);
    return quad * vector_quad(0, column / 4);
}

void add_run(Unit units[ROWS], uint run, uint column) {
#if QUANTISED
    // For one token it is cheaper to scale the run's sum than each of its weights.
    if (TOKENS == 1) {
        float total = 0.0, raw[ROWS];
        UNROLLED(row, ROWS) raw[row] = 0.0;
        UNROLLED(quad, 4) {
            const vec4 inputs = read_input(0, column + 4 * quad);
            total += inputs.x + inputs.y + inputs.z + inputs.w;
            UNROLLED(row, ROWS) raw[row] = add_dot(raw[row], unit_quants(units[row], run, quad), inputs);
        }
        UNROLLED(row, ROWS) {
            sums[row][0] = fma(units[row].scale[run], raw[row], sums[row][0]);
            if (!SIGNED_QUANTS) sums[row][0] = fma(units[row].offset[run], total, sums[row][0]);
        }
        return;
    }
#endif
    UNROLLED(quad, 4) {
        vec4 weights[ROWS];
        UNROLLED(row, ROWS) weights[row] = unit_weights(units[row], run, quad);
        UNROLLED(token, TOKENS) {
            const vec4 inputs = read_input(token, column + 4 * quad);
            UNROLLED(row, ROWS) sums[row][token] = add_dot(sums[row][token], weights[row], inputs);
        }
    }
}

// On a processor, scattered loads wait for one cache miss after another, while loads in order are
// fetched ahead. So this reads a word of each of the tile's cache lines first. The result is zero,
// but the compiler cannot know, and so keeps the loads.
float prefetch(Tile tile) {
    const uint SIDES = OPERATION == GATE ? 2 : 1, PAIR_BYTES = 2 / SIDES * ROW_BYTES, STRIDE = 16 * 64;
    const uint first = tile.first_pair * PAIR_BYTES, end = min(first + TILE_PAIRS * PAIR_BYTES, tile.of.rows * ROW_BYTES);
    uint bits = 0;
    UNROLLED(side, SIDES) {
        const uint start = expert_offset(tile) + (OPERATION == GATE ? p.matrices[side].at : tile.of.at);
        [[dont_unroll]] for (uint at = first; at + STRIDE <= end; at += STRIDE) {
            UNROLLED(line, 16) bits ^= weight_words[tile.matrix + side].at[(start + at) / 4 + 16 * line];
        }
    }
    return float(bits * (p.splits - 1));
}

void add_unit(Tile tile, uint unit) {
    Unit units[ROWS];
    UNROLLED(row, ROWS) units[row] = load_pair_unit(tile, team() * PAIRS + row / 2, row % 2, unit);
    UNROLLED(run, 2) add_run(units, run, run_column(unit, run));
}

// The expert of this workgroup's pick. Routing again in every workgroup costs less than a dispatch and a
// barrier would. The first workgroup of a token's last pick has seen all its picks, and writes them down.
uint route_here(Tile tile) {
    const uint token = tile.first_token / GROUP, rank = tile.first_token % GROUP;
    const uint expert = pick_experts(token, rank + 1);
    if (rank == GROUP - 1 && tile.index == 0) write_routes(token, true);
    return expert - p.first_expert;
}

// Sums over all of one token's picks, by their shares. The team walks along them as along one long row.
void add_picks(Tile tile) {
    const uint first_pick = tile.first_token * GROUP;
    float mixed[ROWS];
    UNROLLED(row, ROWS) mixed[row] = 0.0;
    if (PREFETCH) [[dont_unroll]] for (uint pick = first_pick; pick < first_pick + GROUP; pick++) {
        tile.expert = expert_of(pick) - p.first_expert;
        if (!is_idle(tile)) mixed[0] += prefetch(tile);
    }
    [[dont_unroll]] for (uint item = lane(); item < GROUP * UNITS; item += LANES) {
        const uint pick = first_pick + item / UNITS;
        tile.expert = expert_of(pick) - p.first_expert;
        if (is_idle(tile)) continue;
        input_starts[0] = pick * (COLUMNS / 4);
        UNROLLED(row, ROWS) sums[row][0] = 0.0;
        add_unit(tile, item % UNITS);
        if (EXTRAS != 0) UNROLLED(row, ROWS) {
            const float number = adjustment(tile, min(2 * (tile.first_pair + team() * PAIRS) + row, tile.of.rows - 1));
            // Of the lanes that share a pick, the one with its first unit adds the bias.
            sums[row][0] = has_extra(GAIN) ? sums[row][0] * number : sums[row][0] + (item % UNITS == 0 ? number : 0.0);
        }
        UNROLLED(row, ROWS) mixed[row] = fma(routes[pick].x, sums[row][0], mixed[row]);
    }
    UNROLLED(row, ROWS) sums[row][0] = mixed[row];
}

void main() {
    Tile tile = tile_of_workgroup();
    if (ROUTING == BY_LOGITS) tile.expert = route_here(tile);
    if (is_idle(tile)) return;
    prepare_format();
    UNROLLED(token, TOKENS) {
        input_starts[token] = input_token(tile, token) * (COLUMNS / 4);
        squares[token] = 0.0;
        UNROLLED(row, ROWS) sums[row][token] = 0.0;
    }

    if (ROUTING == ALL_PICKS) {
        add_picks(tile);
    } else {
        if (PREFETCH) sums[0][0] = prefetch(tile);
        [[dont_unroll]] for (uint unit = lane(); unit < UNITS; unit += LANES) add_unit(tile, unit);
    }

    float factors[TOKENS];
    UNROLLED(token, TOKENS) factors[token] = NORMED ? inversesqrt(team_sum(squares[token]) / float(COLUMNS) + p.epsilon) : 1.0;
    finish_teams(tile, factors);
}
