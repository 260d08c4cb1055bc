// Decodes each token's row of a table. A dispatch covers one shard, and skips tokens outside it, or
// gives them zeros if it is the first.
#version 450
#include "include/common.glsl"
#include "include/weights.glsl"

PARAMETERS(uint tokens; uint at; uint first_row; uint rows; uint is_first;);
STEP_INPUT(0);
OUTPUT(0, vec4, results);

void main() {
    prepare_format();
    const uint token = THREAD_INDEX / UNITS, unit = THREAD_INDEX % UNITS;
    if (token >= p.tokens) return;
    const uint row = step_.tokens[token] - p.first_row;
    if (row >= p.rows && p.is_first == 0) return;
    const Unit loaded = load_unit(0, p.at + min(row, p.rows - 1) * ROW_BYTES, unit);
    UNROLLED(run, 2) UNROLLED(quad, 4) {
        const uint column = run_column(unit, run) + 4 * quad;
        const vec4 weights = row < p.rows ? unit_weights(loaded, run, quad) : vec4(0.0);
        if (!past_row_end(column)) results[(token * COLUMNS + column) / 4] = weights;
    }
}
