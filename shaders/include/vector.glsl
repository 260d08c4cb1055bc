// A vector of weights, such as a norm's gains, in input slot 1.
const uint NO_VECTOR = 0, VECTOR_F32 = 1, VECTOR_F16 = 2, VECTOR_BF16 = 3, PLUS_ONE = 4;
const uint VECTOR_KIND = VECTOR_FORMAT % PLUS_ONE;
#define VECTOR_OFFSET float(VECTOR_FORMAT / PLUS_ONE)

INPUT(1, vec4, vector_singles);
INPUT(1, uvec2, vector_halves);

vec4 stored_quad(uint quad) {
    if (VECTOR_KIND == VECTOR_F32) return vector_singles[quad];
    const uvec2 words = vector_halves[quad];
    return VECTOR_KIND == VECTOR_F16 ? unpack_halves(words) : unpack_brain_floats(words);
}

vec4 vector_quad(uint quad) {
    return VECTOR_FORMAT < PLUS_ONE ? stored_quad(quad) : stored_quad(quad) + 1.0;
}
