//! Blocks of 32 weights that start with a half-precision scale.

use super::half_at;

/// Weight `i` of 32: the low nibbles of 16 bytes come first, then the high ones.
pub(super) fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 16] >> (i / 16 * 4) & 15
}

/// Scale, 16 bytes of nibbles.
pub(super) fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (i, weight) in out.iter_mut().enumerate() {
        *weight = scale * (f32::from(nibble(&block[2..], i)) - 8.0);
    }
}

/// Scale, minimum, 16 bytes of nibbles.
pub(super) fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, minimum) = (half_at(block, 0), half_at(block, 2));
    for (i, weight) in out.iter_mut().enumerate() {
        *weight = scale * f32::from(nibble(&block[4..], i)) + minimum;
    }
}

/// Scale, 32 fifth bits, 16 bytes of nibbles.
pub(super) fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (i, weight) in out.iter_mut().enumerate() {
        let fifth = block[2 + i / 8] >> (i % 8) & 1;
        *weight = scale * (f32::from(nibble(&block[6..], i) | fifth << 4) - 16.0);
    }
}

/// Scale, minimum, 32 fifth bits, 16 bytes of nibbles.
pub(super) fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, minimum) = (half_at(block, 0), half_at(block, 2));
    for (i, weight) in out.iter_mut().enumerate() {
        let fifth = block[4 + i / 8] >> (i % 8) & 1;
        *weight = scale * f32::from(nibble(&block[8..], i) | fifth << 4) + minimum;
    }
}

/// Scale, 32 signed bytes.
pub(super) fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (weight, &byte) in out.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(byte as i8);
    }
}
