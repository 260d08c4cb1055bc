// 54 bytes for 256 weights: stretches of 32, 16 and 4 bytes, and a scale. A byte is a fraction in base 3.
// A stretch gives the first digit of each byte, then the second, and so on.
const uint ROW_BYTES = COLUMNS / 256 * 54;
const uint CENTRE = 1;
const bool SIGNED_QUANTS = false;
#include "include/whole_units.glsl"

// Multiplying by a power of 3 drops the digits before the wanted one, and a further 3 pushes that out of the
// byte. Every other byte is taken, so that each has room above it.
uvec4 digits(uvec4 bytes, uvec4 powers) {
    const uvec4 even = (bytes & 0x00ff00ffu) * powers & 0x00ff00ffu;
    const uvec4 odd = (bytes >> 8 & 0x00ff00ffu) * powers & 0x00ff00ffu;
    return even * 3 >> 8 & 0x00030003u | odd * 3 & 0x03000300u;
}

// `run` counts within the block. The last is four digits of the 4 bytes that end at byte 52.
uvec4 load_run(uint matrix, uint at, uint run) {
    const uint start = run < 10 ? run % 2 * 16 : run < 15 ? 32 : 36;
    const uvec4 bytes = load_16_bytes(matrix, at + start, 2);
    const uint place = run < 10 ? run / 2 : run - 10;
    const uint power = place < 4 ? 0x1b090301u >> 8 * place & 255u : 81;
    return digits(run < 15 ? bytes : bytes.wwww, run < 15 ? uvec4(power) : uvec4(1, 3, 9, 27));
}

Unit load_unit(uint matrix, uint row_at, uint unit) {
    const uint at = row_at + unit / 8 * 54;
    const uvec4 first = load_run(matrix, at, unit % 8 * 2);
    const uvec4 second = load_run(matrix, at, unit % 8 * 2 + 1);
    const vec2 scale = vec2(load_half(matrix, at + 52));
    return Unit(uvec4[](first, second), scale, -scale);
}
