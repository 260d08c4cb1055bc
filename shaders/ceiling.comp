// Does nothing but read memory, or nothing but multiply, to measure what the device can reach.
#version 450
#include "include/common.glsl"

const uint READ = 0, MULTIPLY = 1;

PARAMETERS(uint rounds;);
INPUT(0, uvec4, data);
OUTPUT(0, uint, results);

void main() {
    uvec4 bits = uvec4(0);
    if (OPERATION == READ) {
        const uint first = GROUP_INDEX * WORKGROUP * p.rounds * 8 + gl_LocalInvocationID.x;
        for (uint round_ = 0; round_ < p.rounds; round_++) UNROLLED(i, 8) bits ^= data[first + (round_ * 8 + i) * WORKGROUP];
    } else {
        vec4 sums[4];
        const vec4 factor = vec4(1.0 / float(p.rounds + 1));
        UNROLLED(i, 4) sums[i] = vec4(0, 1, 2, 3) + float(THREAD_INDEX + 4 * i);
        for (uint round_ = 0; round_ < p.rounds; round_++) UNROLLED(i, 64) sums[i % 4] = fma(sums[i % 4], factor, factor);
        bits = floatBitsToUint(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    // Almost never true, but the compiler cannot know.
    if ((bits.x ^ bits.y) + (bits.z ^ bits.w) == 0x9e3779b9u) results[0] = bits.x;
}
