// Appends keys and values to the cache, where no product could. An invocation takes 32 numbers of
// each for a quantised cache, and otherwise two.
#version 450
#include "include/common.glsl"
#include "include/cache.glsl"

PARAMETERS(uint tokens; uint shard;);
INPUT(0, vec2, keys);
INPUT(1, vec2, values);
STEP_INPUT(2);
OUTPUT(0, uint, key_words);
OUTPUT(1, uint, value_words);
#include "include/step.glsl"

const uint KEYS_ONLY = 1;
const uint SPAN = QUANTISED_CACHE ? 32 : 2;

vec2 fresh(uint which, uint pair) {
    return which == 0 ? keys[pair] : values[pair];
}

void store(uint which, uint at, uint word) {
    if (which == 0) key_words[at] = word;
    else value_words[at] = word;
}

void store_bytes(uint which, uint first_pair, uint position, uint column) {
    vec4 quads[8];
    float peak = 1e-30, poison = 0.0;
    UNROLLED(i, 8) {
        quads[i] = vec4(fresh(which, first_pair + 2 * i), fresh(which, first_pair + 2 * i + 1));
        peak = max(peak, largest(abs(quads[i])));
        poison += poison_in(quads[i]);
    }
    UNROLLED(i, 8) {
        const ivec4 bytes = ivec4(roundEven(quads[i] * (127.0 / peak)));
        store(which, cache_word(position, column) + i, pack_signed_bytes(bytes));
    }
    store(which, cache_scale_word(position, column), floatBitsToUint(peak / 127.0 + poison));
}

void store_nibbles(uint which, uint first_pair, uint position, uint column) {
    vec4 quads[8];
    float below = 1e-30, above = 0.0, poison = 0.0;
    UNROLLED(i, 8) {
        quads[i] = vec4(fresh(which, first_pair + 2 * i), fresh(which, first_pair + 2 * i + 1));
        below = max(below, largest(-quads[i]));
        above = max(above, largest(quads[i]));
        poison += poison_in(quads[i]);
    }
    // The number furthest from zero becomes -8, so that all sixteen values are of use.
    const float peak = above > below ? above : -below;
    UNROLLED(i, 4) {
        const ivec4 low = min(ivec4(roundEven(quads[2 * i] * (-8.0 / peak))), 7);
        const ivec4 high = min(ivec4(roundEven(quads[2 * i + 1] * (-8.0 / peak))), 7);
        store(which, cache_word(position, column) + i, pack_signed_bytes(low & 15 | high << 4));
    }
    store(which, cache_scale_word(position, column), floatBitsToUint(peak / -8.0 + poison));
}

void main() {
    const uint token = THREAD_INDEX / (COLUMNS / SPAN), column = THREAD_INDEX % (COLUMNS / SPAN) * SPAN;
    if (token >= p.tokens) return;
    const uint position = cache_row_of(token) - p.shard * SHARD_ROWS, first_pair = THREAD_INDEX * (SPAN / 2);
    if (SHARD_ROWS != 0 && position >= SHARD_ROWS) return;
    UNROLLED(which, has_extra(KEYS_ONLY) ? 1 : 2) {
        if (CACHE_BITS == 4) store_nibbles(which, first_pair, position, column);
        else if (CACHE_BITS == 8) store_bytes(which, first_pair, position, column);
        else store(which, position * CACHE_ROW_WORDS + column / 2, pack_nearest(fresh(which, first_pair)));
    }
}
