// Reads weights in their file layout, at any byte address.
//
// Kernels see a row as units of 32 weights. A unit is two runs of 16 consecutive columns, and a run
// is four quads. The format's own file supplies `Unit load_unit(matrix, row_at, unit)` and
// `uint run_column(unit, run)`. In a quantised format a weight is `scale * quant + offset`.
// Every invocation must call `prepare_format()` before it loads a unit.
layout(binding = 0) restrict readonly buffer Words { uint at[]; } weight_words[3];
layout(binding = 0) restrict readonly buffer Quads { uvec4 at[]; } weight_quads[3];

const uint UNITS = CEIL_DIV(COLUMNS, 32);

// `known` is the alignment of `at` within its row. It is a constant, so only one branch remains.
bool aligned(uint known, uint wanted) {
    return known >= wanted && ALIGNMENT >= wanted;
}

uint word_holding(uint matrix, uint at) {
    return weight_words[matrix].at[at / 4];
}

// The word that starts `at % 4` bytes into `low`.
uint funnel(uint low, uint high, uint at, uint known) {
    if (aligned(known, 2)) return at % 4 == 0 ? low : low >> 16 | high << 16;
    // Two shifts, since one by 32 is undefined.
    const uint shift = at % 4 * 8;
    return low >> shift | high << 1 << (31 - shift);
}

uint load_word(uint matrix, uint at, uint known) {
    const uint low = word_holding(matrix, at);
    return aligned(known, 4) ? low : funnel(low, word_holding(matrix, at + 3), at, known);
}

uint load_byte(uint matrix, uint at) {
    return word_holding(matrix, at) >> at % 4 * 8 & 255;
}

// `at` is even within its row.
uint load_short(uint matrix, uint at) {
    if (ALIGNMENT >= 2) return word_holding(matrix, at) >> at % 4 * 8 & 0xffff;
    return load_byte(matrix, at) | load_byte(matrix, at + 1) << 8;
}

float load_half(uint matrix, uint at) {
    return unpackHalf2x16(load_short(matrix, at)).x;
}

uvec2 load_8_bytes(uint matrix, uint at, uint known) {
    const uvec2 words = uvec2(word_holding(matrix, at), weight_words[matrix].at[at / 4 + 1]);
    if (aligned(known, 4)) return words;
    return uvec2(funnel(words.x, words.y, at, known), funnel(words.y, word_holding(matrix, at + 7), at, known));
}

uvec4 load_16_bytes(uint matrix, uint at, uint known) {
    if (aligned(known, 16)) return weight_quads[matrix].at[at / 16];
    uvec4 words;
    UNROLLED(i, 4) words[i] = weight_words[matrix].at[at / 4 + i];
    if (aligned(known, 4)) return words;
    const uvec4 next = uvec4(words.yzw, word_holding(matrix, at + 15));
    UNROLLED(i, 4) words[i] = funnel(words[i], next[i], at, known);
    return words;
}

// A block of a half-precision scale and up to 8 words, with no word loaded twice.
float load_scaled_block(uint matrix, uint at, uint count, out uint words[8]) {
    if (ALIGNMENT < 2) {
        UNROLLED(i, 8) words[i] = i < count ? load_word(matrix, at + 2 + 4 * i, 1) : 0;
        return load_half(matrix, at);
    }
    const bool odd = at % 4 != 0;
    uint low = word_holding(matrix, at);
    const float scale = unpackHalf2x16(odd ? low >> 16 : low).x;
    UNROLLED(i, 8) {
        const uint high = i < count ? weight_words[matrix].at[at / 4 + 1 + i] : 0;
        words[i] = odd ? high : low >> 16 | high << 16;
        low = high;
    }
    return scale;
}

#if QUANTISED
struct Unit {
    uvec4 quants[2];  // a byte each; unless SIGNED_QUANTS they are below 128
    vec2 scale;
    vec2 offset;
};

uvec4 low_nibbles(uvec4 bytes) {
    return bytes & 0x0f0f0f0fu;
}

uvec4 high_nibbles(uvec4 bytes) {
    return bytes >> 4 & 0x0f0f0f0fu;
}

// Moves each of 16 bits to the bottom of a byte of its own. The factors fit a 24-bit multiplier.
uvec4 spread_bits(uint bits) {
    return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u;
}

uvec4 bytes_of(uint word) {
    return uvec4(word) >> uvec4(0, 8, 16, 24) & 255u;
}
#endif

#include "include/table.glsl"
#include "formats/FORMAT.glsl"

#if QUANTISED
vec4 unit_quants(Unit unit, uint run, uint quad) {
    const uint word = unit.quants[run][quad];
    return SIGNED_QUANTS ? unpack_signed_bytes(word) : vec4(uvec4(word, word >> 8, word >> 16, word >> 24) & 255u);
}

vec4 unit_weights(Unit unit, uint run, uint quad) {
    const vec4 quants = unit_quants(unit, run, quad);
    return SIGNED_QUANTS ? quants * unit.scale[run] : fma(quants, vec4(unit.scale[run]), vec4(unit.offset[run]));
}
#endif

// Only an unquantised row can end inside a unit.
bool past_row_end(uint column) {
    return COLUMNS % 32 != 0 && column >= COLUMNS;
}
