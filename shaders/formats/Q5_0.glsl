// 22 bytes: a scale, 32 fifth bits, and 16 bytes whose low nibbles are the first run.
const uint ROW_BYTES = COLUMNS / 32 * 22;
const bool SIGNED_QUANTS = false;

uint run_column(uint unit, uint run) {
    return unit * 32 + run * 16;
}

// Moves each of 16 bits to bit 4 of a byte of its own. The factors fit a 24-bit multiplier.
uvec4 fifth_bits(uint bits) {
    return ((uvec4(bits) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u) << 4;
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    uint words[8];
    const float scale = load_scaled_block(matrix, row_at + unit * 22, 5, words);
    const uvec4 nibbles = uvec4(words[1], words[2], words[3], words[4]);
    const uvec4 first = low_nibbles(nibbles) | fifth_bits(words[0]);
    const uvec4 second = high_nibbles(nibbles) | fifth_bits(words[0] >> 16);
    return Unit(uvec4[](first, second), vec2(scale), vec2(-16.0 * scale));
}
