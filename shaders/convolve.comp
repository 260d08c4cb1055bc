// A causal convolution of DEPTH taps, with a gate before or after it. An invocation takes one column of one token.
// That of a span's first token takes all the tokens that reach into the state, and so is alone in using it.
#version 450
#include "include/common.glsl"
#include "include/vector.glsl"

const uint GATE_BEFORE = 1, GATE_AFTER = 2, REMEMBERED = DEPTH - 1;

PARAMETERS(uint tokens; uint first_token; uint spans;);
INPUT(0, float, x);
INPUT(2, float, gates_before);
STEP_INPUT(3);
INPUT(4, float, gates_after);
OUTPUT(0, float, results);
layout(binding = 2) buffer States { float states[]; };
#include "include/step.glsl"

float window[DEPTH];

float read_input(uint token, uint column) {
    const uint at = token * COLUMNS + column;
    return (OPERATION & GATE_BEFORE) != 0 ? x[at] * gates_before[at] : x[at];
}

void write_result(uint token, uint column) {
    float sum = 0.0;
    UNROLLED(tap, DEPTH) sum = fma(vector_entry(0, column * DEPTH + tap), window[tap], sum);
    const uint at = token * COLUMNS + column;
    results[at] = (OPERATION & GATE_AFTER) != 0 ? sum * gates_after[at] : sum;
}

void main() {
    const uint row = THREAD_INDEX / COLUMNS, column = THREAD_INDEX % COLUMNS;
    if (row >= p.spans * p.tokens) return;
    const uint token = p.first_token + row, within = row % p.tokens;
    if (within >= REMEMBERED) {
        UNROLLED(tap, DEPTH) window[tap] = read_input(token - REMEMBERED + tap, column);
        write_result(token, column);
    }
    if (within > 0) return;

    const uint state = slot_of(token) * REMEMBERED * COLUMNS + column;
    UNROLLED(i, REMEMBERED) window[i + 1] = position_of(token) == 0 ? 0.0 : states[state + i * COLUMNS];
    UNROLLED(later, REMEMBERED) if (later < p.tokens) {
        UNROLLED(i, REMEMBERED) window[i] = window[i + 1];
        window[REMEMBERED] = read_input(token + later, column);
        write_result(token + later, column);
    }
    UNROLLED(i, REMEMBERED) {
        const bool is_long = p.tokens >= REMEMBERED;
        states[state + i * COLUMNS] = is_long ? read_input(token + p.tokens - REMEMBERED + i, column) : window[i + 1];
    }
}
