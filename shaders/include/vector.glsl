// A vector of weights, such as a norm's gains, in input slot 1.
const uint NO_VECTOR = 0, VECTOR_F32 = 1, VECTOR_F16 = 2, VECTOR_BF16 = 3;

INPUT(1, vec4, vector_singles);
INPUT(1, uvec2, vector_halves);

vec4 vector_quad(uint quad) {
    if (VECTOR_FORMAT == VECTOR_F32) return vector_singles[quad];
    const uvec2 words = vector_halves[quad];
    return VECTOR_FORMAT == VECTOR_F16 ? unpack_halves(words) : unpack_brain_floats(words);
}
