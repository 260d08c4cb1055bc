//! The Open Compute Project's microscaling: tiny floating-point numbers that share a power of two.

use super::legacy::nibble;

/// Twice the value of each 4-bit float, which makes them whole.
pub(crate) static FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Two to the power of `exponent - 128`: half the block's scale, to go with [`FP4_LEVELS`].
pub(crate) fn fp4_scale(exponent: u8) -> f32 {
    f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { u32::from(exponent - 1) << 23 })
}

/// An exponent, 16 bytes of nibbles.
pub(super) fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    for (i, weight) in out.iter_mut().enumerate() {
        *weight = fp4_scale(block[0]) * f32::from(FP4_LEVELS[usize::from(nibble(&block[1..], i))]);
    }
}
