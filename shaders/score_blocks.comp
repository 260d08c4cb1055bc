// Scores the finished blocks of DEPTH positions for each token, an invocation for each block. A token has
// `span_groups` workgroups, and a row of `rows` scores. Until it has more blocks than `splits`, it needs none.
#version 450
#include "include/common.glsl"
#include "include/attention.glsl"

OUTPUT(0, float, scores);

void main() {
    const uint within = GROUP_INDEX / p.span_groups, token = p.first_token + within;
    const uint block = GROUP_INDEX % p.span_groups * WORKGROUP + gl_LocalInvocationID.x;
    const uint finished = (position_of(token) + 1) / DEPTH, position = block * DEPTH + DEPTH - 1;
    span_home = home_of(token);
    if (finished <= p.splits || block >= finished || !is_in_shard(position)) return;

    float sums[GROUP];
    UNROLLED(head, GROUP) sums[head] = 0.0;
    [[dont_unroll]] for (uint eight = 0; eight < EIGHTS; eight++) {
        const mat2x4 key = read_cache(KEYS, position, 0, eight);
        UNROLLED(head, GROUP) UNROLLED(side, 2) {
            sums[head] = add_dot(sums[head], q[((token * GROUP + head) * EIGHTS + eight) * 2 + side], key[side]);
        }
    }
    float score = 0.0;
    UNROLLED(head, GROUP) score += max(sums[head], 0.0);
    scores[within * p.rows + block] = score;
}
