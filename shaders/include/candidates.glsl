// What the rounds of top-k selection share. A candidate is a value and its index, both as the bits
// of floats.
const uint FIRST_ROUND = 0, LATER_ROUND = 1;

PARAMETERS(uint tokens; uint candidates; uint block; uint best; uint survivors;);
INPUT(0, uint, logits);
INPUT(0, uvec2, earlier);
OUTPUT(0, uvec2, results);

uvec2 candidate(uint token, uint index) {
    const uint at = token * p.candidates + index;
    return OPERATION == FIRST_ROUND ? uvec2(logits[at], floatBitsToUint(float(index))) : earlier[at];
}

// An integer with the order of the float, and NaN above all.
uint order(uint bits) {
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0xffffffffu;
    return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}
