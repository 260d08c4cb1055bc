// How attention's keys are shared among at most `splits` teams. It depends on the length so far,
// which lets one recording serve every position.
const uint FEWEST_KEYS = 2 * DEPTH;

uint keys_per_split(uint length, uint splits) {
    return max(FEWEST_KEYS, CEIL_DIV(length, splits * DEPTH) * DEPTH);
}
