// For formats that store magnitudes, which are below 64, apart from their signs. A quant is 64 plus
// the signed number, since unsigned bytes are the cheaper to convert.
const bool SIGNED_QUANTS = false;
const uint CENTRE = 64;

// `minus` has a 1 in each byte that is negative.
uvec4 with_signs(uvec4 magnitudes, uvec4 minus) {
    return ((magnitudes | 0x40404040u) ^ (minus << 7) - minus) + minus;
}

// `signs` has a bit for each weight.
Unit signed_unit(uvec4 first, uvec4 second, uint signs, vec2 scale) {
    const uvec4 quants[2] = {with_signs(first, spread_bits(signs)), with_signs(second, spread_bits(signs >> 16))};
    return Unit(quants, scale, -float(CENTRE) * scale);
}

// Completes the 7 signs in each byte with an eighth, which makes the number of minus signs even.
uint even_signs(uint sevens) {
    uint parity = sevens ^ sevens << 4 & 0xf0f0f0f0u;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return sevens | parity & 0x80808080u;
}

// The same, from four times 7 bits in a row.
uint packed_even_signs(uint bits) {
    const uint halves = bits & 0x3fffu | bits << 2 & 0x3fff0000u;
    return even_signs(halves & 0x007f007fu | halves << 1 & 0x7f007f00u);
}
