// Weights times many tokens, on matrix units that sum short runs in f16, which GeForce cards do at twice the rate.
#version 450
#define HALF_SUMS 1
#include "include/half_product.glsl"
