// Picks the GROUP largest of a token's EXPERTS logits. SUBGROUP neighbouring invocations hold the logits
// between them, and each round takes the largest that is left. Under SIGMOID they are ranked by their sigmoids
// plus a bias, which is the vector. Only experts in the KEPT_GROUPS best of GROUPS runs take part.
#include "include/order.glsl"

INPUT(4, float, logits);
OUTPUT(1, vec2, new_routes);

const uint OWN_EXPERTS = CEIL_DIV(EXPERTS, SUBGROUP), UNPICKED = 0xffffffffu;

float own_logits[OWN_EXPERTS];
uint own_ranks[OWN_EXPERTS];
float top_logit;

uint own_expert(uint i) {
#if SUBGROUPS
    return i * SUBGROUP + gl_SubgroupInvocationID;
#else
    return i * SUBGROUP + invocation() % SUBGROUP;
#endif
}

bool is_expert(uint i) {
    return EXPERTS % SUBGROUP == 0 || own_expert(i) < EXPERTS;
}

#ifdef SIGMOID
float unscaled_share(uint i) {
    return sigmoid(own_logits[i]);
}

float rating(uint i) {
    return unscaled_share(i) + vector_entry(0, min(own_expert(i), EXPERTS - 1));
}

// All the shares may be zero.
float divisor(float total) {
    return NORMALISE ? total + 1e-20 : 1.0;
}
#else
float unscaled_share(uint i) {
    return exp(own_logits[i] - top_logit);
}

float rating(uint i) {
    return own_logits[i];
}

float divisor(float total) {
    return total;
}
#endif

#ifdef GROUPED
// Under SIGMOID by its best two experts, and else by its best.
float group_rating(uint group) {
    vec2 best = vec2(-1e30);
    UNROLLED(i, OWN_EXPERTS) if (is_expert(i) && own_expert(i) / (EXPERTS / GROUPS) == group) {
        best = vec2(max(best.x, rating(i)), max(best.y, min(best.x, rating(i))));
    }
    UNROLLED(bit, 7) if (1u << bit < SUBGROUP) {
        const vec2 other = vec2(exchange(best.x, 1u << bit), exchange(best.y, 1u << bit));
        best = vec2(max(best.x, other.x), max(min(best.x, other.x), max(best.y, other.y)));
    }
#ifdef SIGMOID
    return best.x + best.y;
#else
    return best.x;
#endif
}

// A bit for each. Of equal groups the first wins.
uint kept_groups() {
    float ratings[GROUPS];
    UNROLLED(group, GROUPS) ratings[group] = group_rating(group);
    uint kept = 0;
    UNROLLED(group, GROUPS) {
        uint better = 0;
        UNROLLED(other, GROUPS) better += uint(other < group ? ratings[other] >= ratings[group] : ratings[other] > ratings[group]);
        kept |= uint(better < KEPT_GROUPS) << group;
    }
    return kept;
}
#endif

// Makes the first `count` picks, and returns the expert of the last. Of equal logits the first wins.
uint pick_experts(uint token, uint count) {
    uint keys[OWN_EXPERTS];  // zero, which is below any logit's, once picked
    UNROLLED(i, OWN_EXPERTS) {
        own_logits[i] = logits[token * EXPERTS + min(own_expert(i), EXPERTS - 1)];
        own_ranks[i] = UNPICKED;
        keys[i] = is_expert(i) ? order(floatBitsToUint(rating(i))) : 0;
    }
#ifdef GROUPED
    if (KEPT_GROUPS < GROUPS) {
        const uint kept = kept_groups();
        UNROLLED(i, OWN_EXPERTS) if (is_expert(i) && (kept >> own_expert(i) / (EXPERTS / GROUPS) & 1) == 0) keys[i] = 0;
    }
#endif
    uint expert, first_expert;
    [[dont_unroll]] for (uint rank = 0; rank < count; rank++) {
        uint best = 0;
        UNROLLED(i, OWN_EXPERTS) best = max(best, keys[i]);
        UNROLLED(bit, 7) if (1u << bit < SUBGROUP) best = max(best, exchange(best, 1u << bit));
        expert = UNPICKED;
        UNROLLED(i, OWN_EXPERTS) expert = min(expert, keys[i] == best ? own_expert(i) : UNPICKED);
        UNROLLED(bit, 7) if (1u << bit < SUBGROUP) expert = min(expert, exchange(expert, 1u << bit));
        UNROLLED(i, OWN_EXPERTS) if (own_expert(i) == expert) keys[i] = 0, own_ranks[i] = rank;
        if (rank == 0) first_expert = expert;
    }
    top_logit = logits[token * EXPERTS + first_expert];
    return expert;
}

// After all GROUP picks: gives each its share. Every invocation takes part, whether or not it `writes`.
void write_routes(uint token, bool writes) {
    float weights[OWN_EXPERTS], total = 0.0;
    UNROLLED(i, OWN_EXPERTS) {
        weights[i] = unscaled_share(i);
        if (NORMALISE ? own_ranks[i] != UNPICKED : is_expert(i)) total += weights[i];
    }
    UNROLLED(bit, 7) if (1u << bit < SUBGROUP) total += exchange(total, 1u << bit);
    UNROLLED(i, OWN_EXPERTS) if (writes && own_ranks[i] != UNPICKED) {
        new_routes[token * GROUP + own_ranks[i]] = vec2(weights[i] / divisor(total), own_expert(i));
    }
}
