// Vectors of weights, such as a norm's gains. A kernel has one, in input slot 1, or under SEVERAL_VECTORS
// up to three, in the slots of the matrices.
const uint NO_VECTOR = 0, VECTOR_F32 = 1, VECTOR_F16 = 2, VECTOR_BF16 = 3, PLUS_ONE = 4;
const uint VECTOR_KIND = VECTOR_FORMAT % PLUS_ONE;

#ifdef SEVERAL_VECTORS
layout(binding = 0) restrict readonly buffer VectorSingles { vec4 at[]; } vector_singles[3];
layout(binding = 0) restrict readonly buffer VectorHalves { uvec2 at[]; } vector_halves[3];
#define VECTOR(name, which) name[which].at
#else
INPUT(1, vec4, vector_singles);
INPUT(1, uvec2, vector_halves);
#define VECTOR(name, which) name
#endif

vec4 stored_quad(uint which, uint quad) {
    if (VECTOR_KIND == VECTOR_F32) return VECTOR(vector_singles, which)[quad];
    const uvec2 words = VECTOR(vector_halves, which)[quad];
    return VECTOR_KIND == VECTOR_F16 ? unpack_halves(words) : unpack_brain_floats(words);
}

vec4 vector_quad(uint which, uint quad) {
    return VECTOR_FORMAT < PLUS_ONE ? stored_quad(which, quad) : stored_quad(which, quad) + 1.0;
}

float vector_entry(uint which, uint column) {
    return vector_quad(which, column / 4)[column % 4];
}
