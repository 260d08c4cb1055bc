// Quantises each run of 16 inputs to signed bytes, with their scale and their sum.
#version 450
#include "include/common.glsl"

PARAMETERS(uint runs;);
INPUT(0, vec4, x);
OUTPUT(0, uvec4, quants);
OUTPUT(1, vec2, factors);

void main() {
    const uint run = THREAD_INDEX;
    if (run >= p.runs) return;
    vec4 quads[4];
    float peak = 1e-30, poison = 0.0;
    UNROLLED(i, 4) {
        quads[i] = x[4 * run + i];
        peak = max(peak, largest(abs(quads[i])));
        poison += poison_in(quads[i]);
    }
    uvec4 words;
    int total = 0;
    UNROLLED(i, 4) {
        const ivec4 bytes = ivec4(roundEven(quads[i] * (127.0 / peak)));
        words[i] = pack_signed_bytes(bytes);
        total += bytes.x + bytes.y + bytes.z + bytes.w;
    }
    quants[run] = words;
    factors[run] = (peak / 127.0 + poison) * vec2(1.0, total);
}
