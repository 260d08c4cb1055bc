// Measures the matrix units as they multiply f16 and sum in f32.
#version 450
#define FACTOR float16_t
#define SUM float
#include "include/matrix_ceiling.glsl"
