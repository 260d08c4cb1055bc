// Does nothing but multiply matrices of FACTOR into sums of SUM.
#include "include/common.glsl"
#include "include/cooperative.glsl"

#define Totals coopmat<SUM, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>

const uint CHAINS = 8;  // independent sums, which hide the latency of one

PARAMETERS(uint rounds;);
INPUT(0, uvec4, data);
OUTPUT(0, uint, results);

void main() {
    coopmat<FACTOR, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA> left;
    coopmat<FACTOR, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB> right;
    coopMatLoad(left, data, 0, 2, ROW_MAJOR);
    coopMatLoad(right, data, 32, 2, COLUMN_MAJOR);
    Totals sums[CHAINS];
    UNROLLED(i, CHAINS) sums[i] = Totals(SUM(i));
    for (uint round_ = 0; round_ < p.rounds; round_++) UNROLLED(i, CHAINS) sums[i] = coopMatMulAdd(left, right, sums[i]);
    float total = 0.0;
    UNROLLED(i, CHAINS) for (int j = 0; j < sums[i].length(); j++) total += float(sums[i][j]);
    // Never true, but the compiler cannot know.
    if (total == -1.0) results[0] = 1;
}
