// What every kernel starts with. `Constant` in kernel.rs lists the same constants in the same order.
#extension GL_EXT_control_flow_attributes : require

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint COLUMNS = 32;      // numbers in a row of the input
layout(constant_id = 2) const uint ALIGNMENT = 16;    // of the first byte of every row of weights
layout(constant_id = 3) const uint LANES = 1;         // invocations in a team, which shares one sum
layout(constant_id = 4) const uint PAIRS = 1;         // pairs of rows that a team or invocation computes
layout(constant_id = 5) const uint TOKENS = 1;        // tokens that it computes them for
layout(constant_id = 6) const uint TILE_PAIRS = 64;   // pairs of rows that a workgroup computes
layout(constant_id = 7) const uint TILE_TOKENS = 64;  // tokens that it computes them for
layout(constant_id = 8) const uint DEPTH = 1;         // units or keys taken in one step
layout(constant_id = 9) const uint OPERATION = 0;     // each kernel names its own values
layout(constant_id = 10) const uint VECTOR_FORMAT = 0;
layout(constant_id = 11) const uint HEAD_SIZE = 64;
layout(constant_id = 12) const uint ROTATED = 64;     // leading dimensions of a head that RoPE turns
layout(constant_id = 13) const bool HALVES = false;   // whether RoPE pairs i with i + ROTATED / 2
layout(constant_id = 14) const uint GROUP = 1;        // query heads that share a key head, or picks a token
layout(constant_id = 15) const uint QUERIES = 1;      // that a team attends for
layout(constant_id = 16) const bool SPLIT = false;    // whether results are partial sums
layout(constant_id = 17) const uint CACHE_BITS = 16;
layout(constant_id = 18) const uint SUBGROUP = 32;
layout(constant_id = 19) const uint MATRIX_M = 16;
layout(constant_id = 20) const uint MATRIX_N = 16;
layout(constant_id = 21) const uint MATRIX_K = 16;
layout(constant_id = 22) const bool PREFETCH = false;
layout(constant_id = 23) const uint WINDOW = 0;       // positions that a query sees, or 0 for all
layout(constant_id = 24) const uint RING = 0;         // rows of a cache that wraps around
layout(constant_id = 25) const uint ACTIVATION = 0;   // see `gated`
layout(constant_id = 26) const uint ROUTING = 0;
layout(constant_id = 27) const uint EXPERTS = 1;      // that a router chooses among
layout(constant_id = 28) const bool NORMALISE = false;      // whether the shares of a token's picks add up to one
layout(constant_id = 29) const bool NATIVE_SCALES = true;   // whether the driver converts subnormal halves
layout(constant_id = 30) const uint PAGE = 0;         // rows in a page of the cache, or 0 for a single sequence
layout(constant_id = 31) const uint SHARD_ROWS = 0;   // of a cache that takes several bindings
layout(constant_id = 32) const uint EXTRAS = 0;       // flags, which each kernel names for itself
layout(constant_id = 33) const uint VALUE_SIZE = 64;  // of a head, where HEAD_SIZE is that of its keys
layout(constant_id = 34) const uint BLOCK_ROWS = 0;   // positions in a block of sparse attention, or 0 if it is dense
layout(constant_id = 35) const uint SEEN_BLOCKS = 0;  // that a query of sparse attention sees
layout(constant_id = 36) const uint TAPS = 4;         // of a recurrent head's convolution
layout(constant_id = 37) const bool INTERLEAVED = false;    // whether head h has key head h % key heads
layout(constant_id = 38) const uint GROUPS = 1;       // of experts, of which a router keeps some
layout(constant_id = 39) const uint KEPT_GROUPS = 1;

const uint WORKGROUP = gl_WorkGroupSize.x;

#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// Binding 0 is an array of three matrices. Four outputs and seven inputs follow, each a binding of its
// own, because synchronisation validation does not see accesses through an array.
#define INPUT(slot, type, name) layout(binding = 5 + slot) restrict readonly buffer Input_##name { type name[]; }
#define OUTPUT(slot, type, name) layout(binding = 1 + slot) writeonly buffer Output_##name { type name[]; }

// Work is a flat list of workgroups, which the host may hand over in several dispatches.
#define PARAMETERS(fields) layout(push_constant) uniform Parameters { uint first_group; fields } p
#define GROUP_INDEX (p.first_group + gl_WorkGroupID.x)
#define THREAD_INDEX (GROUP_INDEX * WORKGROUP + gl_LocalInvocationID.x)

// The position of the step's first token, and then the tokens. For a batch of sequences, see step.glsl.
#define STEP_INPUT(slot) layout(binding = 5 + slot) restrict readonly buffer Step { uint position; uint tokens[]; } step_

bool has_extra(uint flag) {
    return (EXTRAS & flag) != 0;
}

// One chain of fused multiply-adds, where `sum + dot(a, b)` would take five instructions.
float add_dot(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

float largest(vec4 v) {
    return max(max(v.x, v.y), max(v.z, v.w));
}

// NaN if any of `v` is, and else zero. `max` drops NaN, which must reach the logits to be reported.
float poison_in(vec4 v) {
    return any(isnan(v)) ? uintBitsToFloat(0x7fc00000u) : 0.0;
}

vec4 unpack_halves(uvec2 words) {
    return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

uvec2 pack_halves(vec4 v) {
    return uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw));
}

// AMD's drivers pack by cutting bits off, so this first rounds to the 11 bits of a half.
uint pack_nearest(vec2 v) {
    precise vec2 spread = v * 8193.0;
    precise vec2 rounded = spread - (spread - v);
    return packHalf2x16(rounded);
}

vec4 unpack_brain_floats(uvec2 words) {
    return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xffff0000u, words.y << 16, words.y & 0xffff0000u));
}

vec4 unpack_signed_bytes(uint word) {
    return vec4(ivec4(word << 24, word << 16, word << 8, word) >> 24);
}

uint pack_signed_bytes(ivec4 v) {
    const uvec4 bytes = uvec4(v & 255) << uvec4(0, 8, 16, 24);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// The exponent is capped, since GPUs may return NaN for a quotient by infinity.
float sigmoid(float x) {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

// `cap * tanh(x / cap)`.
float soft_capped(float x, float cap) {
    return cap * (2.0 * sigmoid(2.0 * x / cap) - 1.0);
}

const uint SILU = 0, GELU = 1, SIGMOID_GATE = 2, RELU = 3, CLAMPED_SILU = 4;

float gated(float gate, float up) {
    if (ACTIVATION == SIGMOID_GATE) return sigmoid(gate) * up;
    if (ACTIVATION == RELU) return max(gate, 0.0) * up;
    if (ACTIVATION == CLAMPED_SILU) return min(gate, 7.0) * sigmoid(1.702 * min(gate, 7.0)) * (clamp(up, -7.0, 7.0) + 1.0);
    // GELU's `tanh` is a sigmoid too.
    const float odds = ACTIVATION == GELU ? gate * (1.5957691216 + 0.0713548163 * gate * gate) : gate;
    return gate * sigmoid(odds) * up;
}

// The earliest position that a query sees.
uint first_seen(uint position) {
    return WINDOW == 0 ? 0 : max(position + 1, WINDOW) - WINDOW;
}

// Sparse attention treats what a query sees as a sequence of its own: the chosen blocks, and then the unfinished
// one. This is the query's position there. Such queries share no keys, so each counts as a span.
const bool SPARSE = BLOCK_ROWS != 0, SEVERAL_SPANS = PAGE != 0 || SPARSE;
const uint BLOCK_DIVISOR = BLOCK_ROWS + uint(!SPARSE);

uint position_among_seen(uint position) {
    if (!SPARSE) return position;
    return min((position + 1) / BLOCK_DIVISOR, SEEN_BLOCKS) * BLOCK_ROWS + (position + 1) % BLOCK_DIVISOR - 1;
}

// Shares `count` items among the workgroup. Inside, ITEM is this invocation's. The guard folds away
// where they divide evenly.
#define ITEM (round_ * WORKGROUP + gl_LocalInvocationID.x)
#define SHARE_OUT(count) UNROLLED(round_, CEIL_DIV(count, WORKGROUP)) if ((count) % WORKGROUP == 0 || ITEM < (count))
