// The gated delta rule and the Mamba scan, from the convolution to the output gate. A workgroup takes one head
// of one span, DEPTH tokens at a time.
//
// The rows of a head's matrix do not depend on each other. A team holds QUERIES of them in registers, its lanes
// sharing out the key's dimensions. If the workgroup holds all rows at once, as on a GPU, the matrix is read
// and written once for the whole span.
#version 450
#include "include/common.glsl"
#include "include/team.glsl"

const uint DELTA = 0, MAMBA = 1;

PARAMETERS(uint tokens; uint first_token; uint heads; uint key_heads; float epsilon;);
layout(binding = 0) restrict readonly buffer Parameters_ { vec4 at[]; } parameters[3];
layout(binding = 0) restrict readonly buffer Scalars { float at[]; } scalars[3];
INPUT(0, vec4, q);
INPUT(1, vec4, k);
INPUT(2, vec4, v);
STEP_INPUT(3);
INPUT(4, vec4, gates);
OUTPUT(0, vec4, results);
layout(binding = 2) buffer States { vec4 states[]; };
#include "include/step.glsl"

// Which of the matrices' slots has what.
const uint HEAD_PARAMETERS = 0, STEPS = 1, BETAS = 2;

// All in quads.
const uint KEY = HEAD_SIZE / 4, VALUE = VALUE_SIZE / 4, CHANNELS = 2 * KEY + VALUE;
const uint MATRIX = VALUE_SIZE * KEY, STATE = MATRIX + (TAPS - 1) * CHANNELS;
const uint BIASES = TAPS * CHANNELS, GAINS = BIASES + CHANNELS, RATES = GAINS + VALUE;
const uint OWN = KEY / LANES, PASSES = CEIL_DIV(VALUE_SIZE, TEAMS * QUERIES);

shared vec4 queries_and_keys[DEPTH * 2 * KEY];
shared float values[DEPTH * VALUE_SIZE];  // and then the results
// A token makes a row `s` into `decay * s + (write * v - erase * decay * s·k) * k`, and its result is `read * s·q`.
shared vec4 updates[DEPTH];

uint head, key_head, span_token, state;
bool is_new;
vec4 rows[QUERIES][OWN];

vec4 parameter(uint quad) {
    return parameters[HEAD_PARAMETERS].at[head * (RATES + 1) + quad];
}

// `slot` counts from the oldest input that the state remembers.
vec4 raw_input(uint slot, uint channel) {
    if (slot < TAPS - 1) return is_new ? vec4(0.0) : states[state + MATRIX + slot * CHANNELS + channel];
    const uint token = span_token + slot - (TAPS - 1), keys = (token * p.key_heads + key_head) * KEY;
    if (channel < KEY) return q[keys + channel];
    if (channel < 2 * KEY) return k[keys + channel - KEY];
    return v[(token * p.heads + head) * VALUE + channel - 2 * KEY];
}

void convolve(uint first, uint count) {
    [[dont_unroll]] for (uint item = invocation(); item < count * CHANNELS; item += WORKGROUP) {
        const uint token = item / CHANNELS, channel = item % CHANNELS;
        vec4 sum = parameter(BIASES + channel);
        UNROLLED(tap, TAPS) sum = fma(parameter(tap * CHANNELS + channel), raw_input(first + token + tap, channel), sum);
        sum /= 1.0 + exp(min(-sum, 80.0));
        if (channel < 2 * KEY) queries_and_keys[token * 2 * KEY + channel] = sum;
        else UNROLLED(i, 4) values[token * VALUE_SIZE + 4 * (channel - 2 * KEY) + i] = sum[i];
    }
}

float softplus(float x) {
    // Vulkan's logarithm is coarse near one, so small results come from the series.
    const float odds = exp(min(x, 20.0));
    return x > 20.0 ? x : odds < 0.02 ? odds * (1.0 - odds * (0.5 - odds / 3.0)) : log(1.0 + odds);
}

// A team for each token. The lengths of `q` and `k` go into the factors.
void find_updates(uint first, uint count) {
    [[dont_unroll]] for (uint base = 0; base < count; base += TEAMS) {
        const uint token = min(base + team(), count - 1), at = (span_token + first + token) * p.heads + head;
        const float dt = softplus(scalars[STEPS].at[at] + parameter(RATES).x);
        vec4 update = vec4(exp(parameter(RATES).y * dt), dt, 0.0, 1.0);
        if (OPERATION == DELTA) {
            vec2 squares = vec2(0.0);
            for (uint quad = lane(); quad < KEY; quad += LANES) UNROLLED(side, 2) {
                const vec4 x = queries_and_keys[(2 * token + side) * KEY + quad];
                squares[side] = add_dot(squares[side], x, x);
            }
            const vec2 factors = inversesqrt(vec2(team_sum(squares.x), team_sum(squares.y)) + 1e-6);
            const float write = sigmoid(scalars[BETAS].at[at]) * factors.y;
            update.yzw = vec3(write, write * factors.y, factors.x * inversesqrt(float(HEAD_SIZE)));
        }
        if (lane() == 0 && base + team() < count) updates[token] = update;
    }
}

// It may be past the end in the last pass.
uint own_row(uint pass, uint i) {
    return (pass * TEAMS + team()) * QUERIES + i;
}

uint row_at(uint pass, uint i) {
    return state + min(own_row(pass, i), VALUE_SIZE - 1) * KEY + lane();
}

void advance(uint pass, uint token, float skip) {
    const vec4 update = updates[token];
    const uint queries = token * 2 * KEY + lane(), keys = queries + KEY;
    float own_values[QUERIES], changes[QUERIES], sums[QUERIES];
    UNROLLED(i, QUERIES) {
        own_values[i] = values[token * VALUE_SIZE + min(own_row(pass, i), VALUE_SIZE - 1)];
        changes[i] = update.y * own_values[i];
        sums[i] = 0.0;
    }
    if (OPERATION == DELTA) {
        UNROLLED(quad, OWN) UNROLLED(i, QUERIES) sums[i] = add_dot(sums[i], rows[i][quad], queries_and_keys[keys + quad * LANES]);
        UNROLLED(i, QUERIES) changes[i] -= update.z * update.x * team_sum(sums[i]), sums[i] = 0.0;
    }
    UNROLLED(quad, OWN) {
        const vec4 key = queries_and_keys[keys + quad * LANES], query = queries_and_keys[queries + quad * LANES];
        UNROLLED(i, QUERIES) {
            rows[i][quad] = fma(vec4(changes[i]), key, rows[i][quad] * update.x);
            sums[i] = add_dot(sums[i], rows[i][quad], query);
        }
    }
    UNROLLED(i, QUERIES) {
        const float result = fma(update.w, team_sum(sums[i]), skip * own_values[i]);
        if (lane() == 0 && own_row(pass, i) < VALUE_SIZE) values[token * VALUE_SIZE + own_row(pass, i)] = result;
    }
}

void scan(uint first, uint count) {
    const float skip = OPERATION == MAMBA ? parameter(RATES).z : 0.0;
    [[dont_unroll]] for (uint pass = 0; pass < PASSES; pass++) {
        if (PASSES > 1 || first == 0) UNROLLED(i, QUERIES) UNROLLED(quad, OWN) {
            rows[i][quad] = is_new && first == 0 ? vec4(0.0) : states[row_at(pass, i) + quad * LANES];
        }
        [[dont_unroll]] for (uint token = 0; token < count; token++) advance(pass, token, skip);
        if (PASSES > 1 || first + count == p.tokens) UNROLLED(i, QUERIES) if (own_row(pass, i) < VALUE_SIZE) {
            UNROLLED(quad, OWN) states[row_at(pass, i) + quad * LANES] = rows[i][quad];
        }
    }
}

vec4 result_quad(uint item) {
    return vec4(values[4 * item], values[4 * item + 1], values[4 * item + 2], values[4 * item + 3]);
}

// Leaves each token's factor in `updates`.
void find_norms(uint count) {
    [[dont_unroll]] for (uint base = 0; base < count; base += TEAMS) {
        const uint token = min(base + team(), count - 1);
        float squares = 0.0;
        for (uint quad = lane(); quad < VALUE; quad += LANES) {
            squares = add_dot(squares, result_quad(token * VALUE + quad), result_quad(token * VALUE + quad));
        }
        const float factor = inversesqrt(team_sum(squares) / float(VALUE_SIZE) + p.epsilon);
        if (lane() == 0 && base + team() < count) updates[token].x = factor;
    }
    barrier();
}

void write_results(uint first, uint count) {
    [[dont_unroll]] for (uint item = invocation(); item < count * VALUE; item += WORKGROUP) {
        const uint token = item / VALUE, quad = item % VALUE;
        const uint at = ((span_token + first + token) * p.heads + head) * VALUE + quad;
        const vec4 gate = gates[at];
        vec4 result = result_quad(item);
        if (OPERATION == DELTA) result *= updates[token].x * parameter(GAINS + quad);
        UNROLLED(i, 4) result[i] = gated(gate[i], result[i]);
        results[at] = result;
    }
}

void main() {
    head = GROUP_INDEX % p.heads;
    key_head = INTERLEAVED ? head % p.key_heads : head / (p.heads / p.key_heads);
    span_token = p.first_token + GROUP_INDEX / p.heads * p.tokens;
    state = (slot_of(span_token) * p.heads + head) * STATE;
    is_new = position_of(span_token) == 0;

    [[dont_unroll]] for (uint first = 0; first < p.tokens; first += DEPTH) {
        const uint count = min(DEPTH, p.tokens - first);
        convolve(first, count);
        barrier();
        find_updates(first, count);
        barrier();
        scan(first, count);
        barrier();
        if (OPERATION == DELTA) find_norms(count);
        write_results(first, count);
        barrier();
    }
    // From the oldest on, since a short span leaves some of the remembered inputs, and they move up.
    for (uint channel = invocation(); channel < CHANNELS; channel += WORKGROUP) UNROLLED(slot, TAPS - 1) {
        states[state + MATRIX + slot * CHANNELS + channel] = raw_input(p.tokens + slot, channel);
    }
}
