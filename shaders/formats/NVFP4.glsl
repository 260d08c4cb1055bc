// 36 bytes for 64 weights: four 8-bit floats as scales, and for each a run in 8 bytes, low nibbles first.
const uint ROW_BYTES = COLUMNS / 64 * 36;
#include "include/fp4.glsl"
#include "include/fp8.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 2 * 36;
    const uvec4 nibbles = load_16_bytes(matrix, at + 4 + unit % 2 * 16, 4);
    const uvec4 first = doubled_floats(nibbles.xyxy >> uvec4(0, 0, 4, 4));
    const uvec4 second = doubled_floats(nibbles.zwzw >> uvec4(0, 0, 4, 4));

    const uvec4 codes = bytes_of(load_short(matrix, at + unit % 2 * 2));
    // ggml reads the code for NaN as zero.
    const vec2 scale = mix(0.5 * e4m3_magnitudes(codes).xy, vec2(0.0), equal(codes.xy, uvec2(127)));
    return Unit(uvec4[](first, second), scale, -float(CENTRE) * scale);
}
