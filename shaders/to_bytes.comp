// Quantises each block of 32 inputs to signed bytes. Its factors are its scale, its sum, and the sums of
// its two runs.
#version 450
#include "include/common.glsl"
#include "include/conversion.glsl"

OUTPUT(0, uvec4, quants);
OUTPUT(1, vec4, factors);

const uint BLOCKS = COLUMNS / 32;

void quantise(uint block, float factor) {
    vec4 quads[8];
    float peak = 1e-30, poison = 0.0;
    UNROLLED(i, 8) {
        quads[i] = with_gains(raw_quad(8 * block + i), 8 * block + i);
        peak = max(peak, largest(abs(quads[i])));
        poison += poison_in(quads[i]);
    }
    const uint at = own_token() * BLOCKS + block;
    ivec2 totals = ivec2(0);
    UNROLLED(run, 2) {
        uvec4 words;
        UNROLLED(i, 4) {
            const ivec4 bytes = ivec4(roundEven(quads[4 * run + i] * (127.0 / peak)));
            words[i] = pack_signed_bytes(bytes);
            totals[run] += bytes.x + bytes.y + bytes.z + bytes.w;
        }
        quants[2 * at + run] = words;
    }
    factors[at] = (factor * peak / 127.0 + poison) * vec4(1.0, totals.x + totals.y, totals);
}

void main() {
    float squares = 0.0;
    if (NORMED) EACH_QUAD(QUADS) squares = add_dot(squares, raw_quad(QUAD), raw_quad(QUAD));
    const float factor = norm_factor(squares);
    if (own_token() >= p.tokens) return;
    [[dont_unroll]] for (uint block = lane(); block < BLOCKS; block += LANES) quantise(block, factor);
}
