// One invocation's sums: PAIRS pairs of rows by TOKENS tokens. They are spread across the tile, so
// that neighbours read neighbouring shared memory and write neighbouring results.
const uint ACROSS = TILE_PAIRS / PAIRS, DOWN = TILE_TOKENS / TOKENS;

vec2 sums[PAIRS][TOKENS];

uint own_pair(uint pair) {
    return gl_LocalInvocationID.x % ACROSS + pair * ACROSS;
}

uint own_token(uint token) {
    return gl_LocalInvocationID.x / ACROSS + token * DOWN;
}

void start_sums(Tile tile) {
    UNROLLED(pair, PAIRS) UNROLLED(token, TOKENS) sums[pair][token] = residual_of(tile, own_pair(pair), own_token(token));
}

void finish_sums(Tile tile) {
    UNROLLED(token, TOKENS) UNROLLED(pair, PAIRS) finish(tile, own_pair(pair), own_token(token), sums[pair][token]);
}
