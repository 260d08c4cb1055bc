// The layout of keys and of values, as `CacheType::row_bytes` sizes it. A position is a row of COLUMNS halves or,
// in a quantised cache, of COLUMNS signed numbers of CACHE_BITS followed by an f32 scale for every 32.
// A word of nibbles has its first four numbers in the low halves of its bytes.
const bool QUANTISED_CACHE = CACHE_BITS < 16;
const uint CACHE_ROW_WORDS = QUANTISED_CACHE ? CEIL_DIV(COLUMNS / 32 * (CACHE_BITS + 1), 4) * 4 : COLUMNS / 2;

uint cache_word(uint position, uint column) {
    return position * CACHE_ROW_WORDS + column / (32 / CACHE_BITS);
}

uint cache_scale_word(uint position, uint column) {
    return cache_word(position, COLUMNS) + column / 32;
}
