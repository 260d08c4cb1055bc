// An integer with the order of the float, and NaN above all.
uint order(uint bits) {
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0xffffffffu;
    return bits >= 0x80000000u ? ~bits : bits | 0x80000000u;
}
