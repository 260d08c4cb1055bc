// 136 bytes for 256 weights: a factor, the upper bit pairs and the low nibbles of 8 scales, and
// 16 bytes of nibbles for each.
const uint ROW_BYTES = COLUMNS / 256 * 136;
#include "include/iq4.glsl"

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 136, group = unit % 8;
    const uvec2 head = load_8_bytes(matrix, at, 8);
    const uint scale = head.y >> 4 * group & 15 | head.x >> 12 + 2 * group & 48;
    return iq4_unit(load_16_bytes(matrix, at + 8 + 16 * group, 8), unpack_scales(head.x).x * (float(scale) - 32.0));
}
