// Norms and rotates the heads of a single token inside attention, which saves a dispatch and a barrier in
// each layer. The first two vectors are the gains of the queries and of the keys, and the third is the keys.
// Under NEW_VALUES it norms and stores the values too.
#define SEVERAL_VECTORS
#include "include/vector.glsl"

INPUT(4, vec4, turns);
INPUT(5, vec4, raw_values);
INPUT(6, vec4, value_gains);
OUTPUT(2, uvec4, new_keys);
OUTPUT(3, uvec4, new_values);

const uint QUERY_HEADS = 0, KEY_HEAD = 1;

// This lane's part of one head, in the order that RoPE leaves it in.
void finish_head(uint which, uint head, out mat2x4 eights[OWN]) {
    float squares = 0.0;
    UNROLLED(i, OWN) {
        const uint eight = own_eight(i);
        const bool turned = ROTATED == HEAD_SIZE || eight < ROTATED / 8, apart = HALVES && turned;
        mat2x4 gained;
        UNROLLED(side, 2) {
            const uint quad = apart ? eight + side * (ROTATED / 8) : 2 * eight + side, at = head * 2 * EIGHTS + quad;
            const vec4 raw = which == QUERY_HEADS ? q[at] : vector_singles[2].at[at];
            if (owns(i)) squares = add_dot(squares, raw, raw);
            gained[side] = raw * vector_quad(which, quad);
        }
        if (apart) gained = mat2x4(vec4(gained[0].xy, gained[1].xy).xzyw, vec4(gained[0].zw, gained[1].zw).xzyw);
        UNROLLED(side, 2) {
            const vec4 turn = turned ? turns[2 * eight + side] : vec4(1.0, 0.0, 1.0, 0.0);
            eights[i][side] = gained[side] * turn.xxzz + gained[side].yxwz * turn.yyww * vec4(-1.0, 1.0, -1.0, 1.0);
        }
    }
    const float factor = inversesqrt(team_sum(squares) / float(HEAD_SIZE) + p.epsilon);
    UNROLLED(i, OWN) eights[i] *= factor;
}

void norm_value(uint key_head, out mat2x4 eights[OWN]) {
    float squares = 0.0;
    UNROLLED(i, OWN) UNROLLED(side, 2) {
        const uint quad = 2 * own_eight(i) + side;
        const vec4 raw = raw_values[key_head * 2 * EIGHTS + quad];
        if (owns(i)) squares = add_dot(squares, raw, raw);
        eights[i][side] = raw * value_gains[quad];
    }
    const float factor = inversesqrt(team_sum(squares) / float(HEAD_SIZE) + p.epsilon);
    UNROLLED(i, OWN) eights[i] *= factor;
}

// Rounds `eight` as the cache would.
uvec4 as_cached(inout mat2x4 eight) {
    const uvec4 halves = uvec4(pack_nearest(eight[0].xy), pack_nearest(eight[0].zw), pack_nearest(eight[1].xy), pack_nearest(eight[1].zw));
    eight = mat2x4(unpack_halves(halves.xy), unpack_halves(halves.zw));
    return halves;
}

// Other teams may not see the new key in the cache, so it is not read from there. The team that `takes`
// it starts from it, and the one that `stores` it does so for later steps.
void start_from_new_key(uint key_head, bool takes, bool stores) {
    mat2x4 key[OWN], value[OWN];
    finish_head(KEY_HEAD, key_head, key);
    if (has_extra(NEW_VALUES)) norm_value(key_head, value);
    UNROLLED(i, OWN) {
        const uint at = cached_row(span_position) * (CACHE_ROW_WORDS / 4) + key_head * EIGHTS + own_eight(i);
        const uvec4 stored_key = as_cached(key[i]);
        if (stores && owns(i)) new_keys[at] = stored_key;
        if (has_extra(NEW_VALUES)) {
            const uvec4 stored_value = as_cached(value[i]);
            if (stores && owns(i)) new_values[at] = stored_value;
        } else {
            value[i] = read_cache(VALUES, span_position, key_head, own_eight(i));
        }
    }
    UNROLLED(query, QUERIES) {
        float score = 0.0;
        UNROLLED(i, OWN) UNROLLED(side, 2) score = add_dot(score, queries[query][i][side], key[i][side]);
        score = capped(team_sum(score));
        if (!takes) continue;
        peaks[query] = score;
        totals[query] = 1.0;
        UNROLLED(i, OWN_VALUES) sums[query][i] = value[i];
    }
}
