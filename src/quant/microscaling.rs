//! Microscaling: 4-bit floats that share a scale of one byte.

use super::{float::e4m3, legacy::nibble};

/// Twice the value of each 4-bit float, which makes them whole.
pub(crate) static FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Two to the power of each exponent less 128: half the block's scale, to go with [`FP4_LEVELS`].
pub(crate) static MXFP4_SCALES: [f32; 256] = {
    let mut scales = [f32::from_bits(0x0020_0000); 256];
    let mut exponent = 1;
    while exponent < 256 {
        scales[exponent] = 2.0 * scales[exponent - 1];
        exponent += 1;
    }
    scales
};

/// An exponent, 16 bytes of nibbles.
pub(super) fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    for (i, weight) in out.iter_mut().enumerate() {
        *weight = MXFP4_SCALES[usize::from(block[0])] * f32::from(FP4_LEVELS[usize::from(nibble(&block[1..], i))]);
    }
}

/// Half of each scale of NVFP4, to go with [`FP4_LEVELS`]. As in ggml, a scale's sign bit is ignored, and the
/// code for NaN is zero without that bit and 480 with it.
pub(crate) static NVFP4_SCALES: [f32; 256] = {
    let mut scales = [0.0; 256];
    let mut code = 0;
    while code < 127 {
        scales[code] = e4m3(code as u8) / 2.0;
        scales[code + 128] = scales[code];
        code += 1;
    }
    scales[255] = 480.0 / 2.0;
    scales
};

/// 4 scales, and for each 8 bytes whose low nibbles come first.
pub(super) fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    for (i, weight) in out.iter_mut().enumerate() {
        let run = i / 16;
        let code = block[4 + 8 * run + i % 8] >> (i / 8 % 2 * 4) & 15;
        *weight = NVFP4_SCALES[usize::from(block[run])] * f32::from(FP4_LEVELS[usize::from(code)]);
    }
}
