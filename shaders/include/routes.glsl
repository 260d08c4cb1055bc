// A pick is one token's choice of one expert. Its route holds the expert's share, and then its number.
INPUT(4, vec2, routes);

const uint NO_PICK = 0xffffffffu;

uint expert_of(uint pick) {
    return uint(routes[pick].y);
}
