// One subgroup's sums on matrix units: PAIRS pairs of rows by TOKENS tokens of the workgroup's tile.
// The two sides of a pair are neighbouring rows.
const uint ROW_BLOCKS = 2 * PAIRS / MATRIX_M, TOKEN_BLOCKS = TOKENS / MATRIX_N, BLOCKS = ROW_BLOCKS * TOKEN_BLOCKS;

shared float finished[SUBGROUP_COUNT * MATRIX_M * MATRIX_N];

Sums sums[BLOCKS];

// What a token's sums are still to be multiplied by. The kernel supplies it.
float token_scale(Tile tile, uint token);

// The first row, and the first token, of one of this subgroup's blocks.
uint block_row(uint block) {
    return gl_SubgroupID % (TILE_PAIRS / PAIRS) * 2 * PAIRS + block * MATRIX_M;
}

uint block_token(uint block) {
    return gl_SubgroupID / (TILE_PAIRS / PAIRS) * TOKENS + block * MATRIX_N;
}

void start_sums() {
    UNROLLED(block, BLOCKS) sums[block] = Sums(0.0);
}

// Only the driver knows which invocation holds which sum, so they go through shared memory. The
// block is picked by constant indices: a computed one would put all the sums in scratch memory.
void finish_block(Tile tile, uint block) {
    const uint own = gl_SubgroupID * MATRIX_M * MATRIX_N;
    UNROLLED(i, BLOCKS) if (i == block) coopMatStore(sums[i], finished, own, MATRIX_M, COLUMN_MAJOR);
    subgroup_barrier();
    UNROLLED(round_, CEIL_DIV(MATRIX_M * MATRIX_N / 2, SUBGROUP)) {
        const uint i = round_ * SUBGROUP + gl_SubgroupInvocationID;
        const uint pair = block_row(block / TOKEN_BLOCKS) / 2 + i % (MATRIX_M / 2);
        const uint token = block_token(block % TOKEN_BLOCKS) + i / (MATRIX_M / 2);
        if (i >= MATRIX_M * MATRIX_N / 2) continue;
        const vec2 both = vec2(finished[own + 2 * i], finished[own + 2 * i + 1]);
        finish(tile, pair, token, both * token_scale(tile, token) + residual_of(tile, pair, token));
    }
    subgroup_barrier();
}

void finish_sums(Tile tile) {
    [[dont_unroll]] for (uint block = 0; block < BLOCKS; block++) finish_block(tile, block);
}
