// The column of one side of pair `pair`, in a row of heads.
uint rotary_column(uint pair, uint side) {
    const uint within = pair % (HEAD_SIZE / 2);
    return HALVES && within < ROTATED / 2 ? 2 * pair - within + side * (ROTATED / 2) : 2 * pair + side;
}

INPUT(2, vec2, angles);

vec2 rotate(vec2 x, uint pair, uint token) {
    const uint within = pair % (HEAD_SIZE / 2);
    if (within >= ROTATED / 2) return x;
    const vec2 turn = angles[token * (ROTATED / 2) + within];
    return vec2(x.x * turn.x - x.y * turn.y, x.x * turn.y + x.y * turn.x);
}
