// Reads weights in their file layout, at any byte address.
//
// Kernels see a row as units of 32 weights. A unit is two runs of 16 consecutive columns, and a run
// is four quads. The format's own file supplies `Unit load_unit(matrix, row_at, unit)` and
// `uint run_column(unit, run)`. In a quantised format a weight is `scale * quant + offset`.
// Where `offset` is always `-CENTRE * scale` the format says so, and else CENTRE is zero.
// Every invocation must call `prepare_format()` before it loads a unit.
layout(binding = 0) restrict readonly buffer Words { uint at[]; } weight_words[3];
layout(binding = 0) restrict readonly buffer Quads { uvec4 at[]; } weight_quads[3];

const uint UNITS = CEIL_DIV(COLUMNS, 32);

// `known` is the alignment of `at` within its row. It is a constant, so only one branch remains.
bool aligned(uint known, uint wanted) {
    return known >= wanted && ALIGNMENT >= wanted;
}

#ifdef UNITS_AHEAD
// A kernel that loads ahead calls `load_unit` twice. After `start_fetch()` the call keeps the words that
// it loads, and its result is dropped. After `start_decode()` it is given those words again. Which words
// a unit takes depends on constants alone, so compilers keep them in registers.
uint fetched[64 * UNITS_AHEAD], next_fetched;
bool fetching;

void start_fetch() {
    fetching = true;
    next_fetched = 0;
}

void start_decode() {
    fetching = false;
    next_fetched = 0;
}

uint through_registers(uint word) {
    if (fetching) fetched[next_fetched] = word;
    return fetched[next_fetched++];
}
#else
uint through_registers(uint word) {
    return word;
}
#endif

uint word_number(uint matrix, uint index) {
    return through_registers(weight_words[matrix].at[index]);
}

uint word_holding(uint matrix, uint at) {
    return word_number(matrix, at / 4);
}

// Two halves. Trained models have subnormal scales, which Vulkan lets a driver convert to zero.
vec2 unpack_scales(uint word) {
    if (NATIVE_SCALES) return unpackHalf2x16(word);
    const uvec2 halves = uvec2(word << 16, word);
    const vec2 smallest = uintBitsToFloat(halves & 0x80000000u | floatBitsToUint(exp2(-24.0)));
    return mix(unpackHalf2x16(word), smallest * vec2(halves >> 16 & 0x3ffu), equal(halves & 0x7c000000u, uvec2(0)));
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
    return unpack_scales(load_short(matrix, at)).x;
}

uvec2 load_8_bytes(uint matrix, uint at, uint known) {
    const uvec2 words = uvec2(word_holding(matrix, at), word_number(matrix, at / 4 + 1));
    if (aligned(known, 4)) return words;
    return uvec2(funnel(words.x, words.y, at, known), funnel(words.y, word_holding(matrix, at + 7), at, known));
}

uvec4 load_16_bytes(uint matrix, uint at, uint known) {
    uvec4 words;
    if (aligned(known, 16)) {
        words = weight_quads[matrix].at[at / 16];
        UNROLLED(i, 4) words[i] = through_registers(words[i]);
        return words;
    }
    UNROLLED(i, 4) words[i] = word_number(matrix, at / 4 + i);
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
    const float scale = unpack_scales(odd ? low >> 16 : low).x;
    UNROLLED(i, 8) {
        const uint high = i < count ? word_number(matrix, at / 4 + 1 + i) : 0;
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
