// How attention's keys are shared among at most `splits` teams. It depends on the length so far,
// which lets one recording serve every position.
//
// A team takes its keys one after another, and merging takes the teams so, which balances at about
// the root of the length.
uint keys_per_split(uint length, uint splits) {
    const uint fewest = max(2 * DEPTH, 1u << findMSB(length) / 2);
    return CEIL_DIV(max(fewest, CEIL_DIV(length, splits)), DEPTH) * DEPTH;
}
