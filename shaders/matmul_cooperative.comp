// Weights times many tokens, on matrix units that sum in f32.
#version 450
#define HALF_SUMS 0
#include "include/half_product.glsl"
