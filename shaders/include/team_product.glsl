// What the mat-vec kernels share. Each lane of a team has its own part of the sums of the team's rows.
const uint ROWS = 2 * PAIRS;

float sums[ROWS][TOKENS];

// Adds the parts up, and writes them, times each token's factor. Every lane learns every sum, so each
// finishes a different pair, and they wait for memory together.
void finish_teams(Tile tile, float factors[TOKENS]) {
    vec2 own[CEIL_DIV(PAIRS * TOKENS, LANES)];
    UNROLLED(token, TOKENS) UNROLLED(pair, PAIRS) {
        const uint i = token * PAIRS + pair;
        const vec2 both = factors[token] * vec2(team_sum(sums[2 * pair][token]), team_sum(sums[2 * pair + 1][token]));
        if (i % LANES == 0 || i % LANES == lane()) own[i / LANES] = both;
    }
    UNROLLED(round_, CEIL_DIV(PAIRS * TOKENS, LANES)) {
        const uint i = round_ * LANES + lane(), pair = team() * PAIRS + i % PAIRS, token = i / PAIRS;
        if (token < TOKENS) finish(tile, pair, token, own[round_] + residual_of(tile, pair, token));
    }
}
