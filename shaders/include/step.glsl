// Where a step's tokens are in their sequences. It follows STEP_INPUT.
//
// For a batch of sequences, the step has the number of tokens in place of a position. After the tokens come
// ROW_WORDS for each, and then the sequences' lists of pages. batch.rs writes it so.
const uint ROW_POSITION = 0, ROW_PAGES = 1, ROW_SLOT = 2, ROW_WORDS = 3;

uint row_word(uint token, uint field) {
    return step_.tokens[step_.position + token * ROW_WORDS + field];
}

uint position_of(uint token) {
    return PAGE == 0 ? step_.position + token : row_word(token, ROW_POSITION);
}

uint slot_of(uint token) {
    return PAGE == 0 ? 0 : row_word(token, ROW_SLOT);
}

// What leads to the cache of a token's sequence: the first row of its ring, or the start of its list of pages.
uint home_of(uint token) {
    if (PAGE == 0) return 0;
    return RING == 0 ? row_word(token, ROW_PAGES) : slot_of(token) * RING;
}

// Where a position's keys and values are cached. A divisor of zero would not compile, even unused.
uint cache_row(uint home, uint position) {
    if (RING != 0) return home + position % (RING + uint(RING == 0));
    if (PAGE == 0) return position;
    const uint rows = PAGE + uint(PAGE == 0);
    return step_.tokens[home + position / rows] * rows + position % rows;
}

// Where a token's own keys and values go.
uint cache_row_of(uint token) {
    return cache_row(home_of(token), position_of(token));
}
