// The table in which a format looks up its weights. The build script defines TABLE_WORDS and TABLE
// from shader_tables.rs.
#ifdef TABLE_WORDS
const uvec4 CONSTANT_TABLE[TABLE_WORDS / 4] = uvec4[](TABLE);

// NVIDIA's constant memory serves one address at a time, so look-ups go to a shared copy.
shared uint table[TABLE_WORDS];

void prepare_format() {
    [[dont_unroll]] for (uint quad = gl_LocalInvocationID.x; quad < TABLE_WORDS / 4; quad += WORKGROUP) {
        const uvec4 words = CONSTANT_TABLE[quad];
        UNROLLED(i, 4) table[4 * quad + i] = words[i];
    }
    barrier();
}

uvec4 look_up(uvec4 indices) {
    return uvec4(table[indices.x], table[indices.y], table[indices.z], table[indices.w]);
}
#else
void prepare_format() {}
#endif
