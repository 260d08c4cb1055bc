// Does nothing but take packed 8-bit dot products, to measure what the device can reach.
#version 450
#extension GL_EXT_integer_dot_product : require
#include "include/common.glsl"

PARAMETERS(uint rounds;);
INPUT(0, int, data);
OUTPUT(0, int, results);

void main() {
    const int factor = data[0];
    int sums[16];
    UNROLLED(i, 16) sums[i] = int(THREAD_INDEX + i);
    // Each product takes an earlier sum, so that none can be moved out of the loop.
    for (uint round_ = 0; round_ < p.rounds; round_++) {
        UNROLLED(i, 64) sums[i % 16] += dotPacked4x8EXT(sums[(i + 8) % 16], factor);
    }
    int bits = 0;
    UNROLLED(i, 16) bits ^= sums[i];
    // Almost never true, but the compiler cannot know.
    if (bits == 0x1e3779b9) results[0] = bits;
}
