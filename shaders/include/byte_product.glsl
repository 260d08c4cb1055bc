// What the products of quantised weights and 8-bit inputs share. to_bytes.comp made the input.
//
// A step takes two units of each row. Between them they hold two blocks of 32 consecutive columns, which
// are numbered as four runs. The inputs of a block have one scale, and so have its weights unless the
// format has FINE_SCALES.
INPUT(0, uvec4, x_quants);
INPUT(1, vec4, x_factors);

// Other offsets are taken out of the quants, so that they cost nothing for each token.
const bool MINIMA = !SIGNED_QUANTS && CENTRE == 0;

// Where the kernel keeps a step. A weight's factors are its scale and offset.
void put_weights(uint run, uint pair, uint side, uvec4 quants, vec2 factors);
void put_inputs(uint run, uint token, uvec4 quants);
void put_input_factors(uint block, uint token, vec4 factors);

// Whether a block is one run of each unit, and not both runs of one.
bool runs_lie_apart() {
    return run_column(0, 1) != 16;
}

// The number in its row of one of the blocks of a step. One past the end stands for the last.
uint block_in_row(uint first_unit, uint block) {
    return min(runs_lie_apart() ? run_column(first_unit, block) / 32 : first_unit + block, UNITS - 1);
}

// Each byte less CENTRE. The top bits keep borrows from crossing between bytes.
uvec4 centred(uvec4 quants) {
    return CENTRE == 0 ? quants : quants + (0x80808080u - CENTRE * 0x01010101u) ^ 0x80808080u;
}

void stage(Tile tile, uint first_unit) {
    // An invocation takes both sides, so that a gate and its `up` are loaded together.
    SHARE_OUT(2 * TILE_PAIRS) {
        const uint pair = ITEM / 2, second = ITEM % 2;
        const uint unit = UNITS % 2 == 0 ? first_unit + second : min(first_unit + second, UNITS - 1);
        Unit loaded[2];
        UNROLLED(side, 2) loaded[side] = load_pair_unit(tile, pair, side, unit);
        UNROLLED(side, 2) UNROLLED(run, 2) {
            const vec2 factors = vec2(loaded[side].scale[run], loaded[side].offset[run]);
            put_weights(runs_lie_apart() ? 2 * run + second : 2 * second + run, pair, side, centred(loaded[side].quants[run]), factors);
        }
    }
    SHARE_OUT(4 * TILE_TOKENS) {
        const uint run = ITEM % 4, token = ITEM / 4;
        put_inputs(run, token, x_quants[(input_token(tile, token) * UNITS + block_in_row(first_unit, run / 2)) * 2 + run % 2]);
    }
    SHARE_OUT(2 * TILE_TOKENS) {
        const uint block = ITEM % 2, token = ITEM / 2;
        const vec4 factors = x_factors[input_token(tile, token) * UNITS + block_in_row(first_unit, block)];
        put_input_factors(block, token, UNITS % 2 == 0 || first_unit + block < UNITS ? factors : vec4(0.0));
    }
}
