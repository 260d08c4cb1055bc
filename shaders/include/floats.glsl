// The unquantised formats, which differ in WEIGHT_BYTES.
#include "include/whole_units.glsl"

const uint UNIT_BYTES = 32 * WEIGHT_BYTES;
const uint ROW_BYTES = COLUMNS * WEIGHT_BYTES;

struct Unit {
    uvec4 words[UNIT_BYTES / 16];
};

Unit load_unit(uint matrix, uint row_at, uint unit) {
    Unit loaded;
    UNROLLED(i, UNIT_BYTES / 16) {
        const uint at = unit * UNIT_BYTES + 16 * i;
        if (COLUMNS % 32 == 0) {
            loaded.words[i] = load_16_bytes(matrix, row_at + at, 16);
            continue;
        }
        // Past the end of the row its last word is loaded and dropped, so that every unit takes the same loads.
        UNROLLED(j, 4) {
            const uint word = load_word(matrix, row_at + min(at + 4 * j, ROW_BYTES - 4), 4);
            loaded.words[i][j] = at + 4 * j < ROW_BYTES ? word : 0;
        }
    }
    return loaded;
}

uvec2 quad_of_shorts(Unit unit, uint run, uint quad) {
    const uvec4 words = unit.words[run * 2 + quad / 2];
    return quad % 2 == 0 ? words.xy : words.zw;
}
