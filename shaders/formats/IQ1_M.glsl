// 56 bytes for 256 weights: 32 indices, a nibble for each with its upper 3 bits and whether its
// levels move up or down by an eighth, and 4 shorts of four 3-bit scales and a quarter of the factor.
const uint ROW_BYTES = COLUMNS / 256 * 56;
const uint CENTRE = 9;
#include "include/iq1.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 56, group = unit % 8;
    const uvec4 nibbles = uvec4(load_short(matrix, at + 32 + 2 * group)) >> uvec4(0, 4, 8, 12);
    const uvec4 levels[2] = ternary_levels(bytes_of(load_word(matrix, at + 4 * group, 4)) | (nibbles & 7u) << 8);
    // The shift changes within a run, so quants count in eighths, from -9.
    const uvec4 raised = mix(uvec4(0), uvec4(0x02020202u), equal(nibbles & 8u, uvec4(0)));

    const uvec2 tail = load_8_bytes(matrix, at + 48, 8);
    const uvec2 quarters = tail >> 12 & 15u | tail >> 24 & 0xf0u;
    const uint scales = (group < 4 ? tail.x : tail.y) >> (group & 2) * 8 + group % 2 * 6;
    const float factor = unpack_scales(quarters.x | quarters.y << 8).x;
    const vec2 scale = factor * (0.25 * vec2(scales & 7, scales >> 3 & 7) + 0.125);
    return Unit(uvec4[](levels[0] << 3 | raised.xxyy, levels[1] << 3 | raised.zzww), scale, -float(CENTRE) * scale);
}
