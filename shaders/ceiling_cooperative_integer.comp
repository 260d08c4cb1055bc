// Measures the matrix units as they multiply bytes.
#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define FACTOR int8_t
#define SUM int
#include "include/matrix_ceiling.glsl"
