// Teams of LANES neighbouring invocations that share a sum. Every invocation of the workgroup must
// reach each exchange.
#if SUBGROUPS
#extension GL_KHR_shader_subgroup_shuffle : require

// The pipeline knows the subgroup size and asks for full subgroups, so this numbers every invocation
// once. Teams of one keep the plain index, of which compilers can prove more.
uint invocation() {
    return LANES == 1 ? gl_LocalInvocationID.x : gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
}

uint exchange(uint value, uint distance) {
    return subgroupShuffleXor(value, distance);
}
#else
shared uint exchanged[128];  // no kernel with teams has a larger workgroup

uint invocation() {
    return gl_LocalInvocationID.x;
}

uint exchange(uint value, uint distance) {
    barrier();
    exchanged[invocation()] = value;
    barrier();
    return exchanged[invocation() ^ distance];
}
#endif

float exchange(float value, uint distance) {
    return uintBitsToFloat(exchange(floatBitsToUint(value), distance));
}

const uint TEAMS = WORKGROUP / LANES;

uint team() {
    return invocation() / LANES;
}

uint lane() {
    return invocation() % LANES;
}

float team_sum(float value) {
    UNROLLED(bit, 7) if (1u << bit < LANES) value += exchange(value, 1u << bit);
    return value;
}

float team_max(float value) {
    UNROLLED(bit, 7) if (1u << bit < LANES) value = max(value, exchange(value, 1u << bit));
    return value;
}
