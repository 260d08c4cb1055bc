// The layout of keys and of values, as `CacheType::row_bytes` sizes it. A position is a row of
// COLUMNS halves or, in a byte cache, of COLUMNS signed bytes followed by an f32 scale for every 32.
const uint CACHE_ROW_WORDS = BYTE_CACHE ? CEIL_DIV(COLUMNS / 32 * 9, 4) * 4 : COLUMNS / 2;

uint cache_scale_word(uint position, uint column) {
    return position * CACHE_ROW_WORDS + COLUMNS / 4 + column / 32;
}
