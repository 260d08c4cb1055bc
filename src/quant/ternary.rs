//! Formats for models that were trained with two or three levels. A block has one half-precision scale.

use std::array::from_fn;

use super::half_at;

/// Scale, 128 bits that are set for plus.
pub(super) fn q1_0(block: &[u8; 18], out: &mut [f32; 128]) {
    let scale = half_at(block, 0);
    for (i, weight) in out.iter_mut().enumerate() {
        *weight = if block[2 + i / 8] >> (i % 8) & 1 == 1 { scale } else { -scale };
    }
}

/// Scale, 64 bit pairs in order.
pub(super) fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = half_at(block, 0);
    for (i, weight) in out.iter_mut().enumerate() {
        let pair = block[2 + i / 4] >> (i % 4 * 2) & 3;
        *weight = scale * (f32::from(pair) - 1.0);
    }
}

/// Twice 32 bytes, whose lowest bit pairs come first. Scale.
pub(super) fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = half_at(block, 64);
    for (i, weight) in out.iter_mut().enumerate() {
        let pair = block[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3;
        *weight = scale * (f32::from(pair) - 1.0);
    }
}

/// 52 bytes of digits, scale.
pub(super) fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = half_at(block, 52);
    for (run, weights) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        *weights = tq1_digits(block, run).map(|digit| scale * (f32::from(digit) - 1.0));
    }
}

/// The digits of one of the 16 runs of 16 weights in a block of TQ1_0.
///
/// The bytes lie in stretches of 32, 16 and 4. A stretch gives the first digit of each byte, then the second, and
/// so on: five digits in all, or four in the last stretch.
#[inline(always)]
pub(crate) fn tq1_digits(block: &[u8], run: usize) -> [u8; 16] {
    const POWERS: [u8; 5] = [1, 3, 9, 27, 81];
    let (start, place) = match run {
        0..10 => (run % 2 * 16, run / 2),
        10..15 => (32, run - 10),
        _ => return from_fn(|i| first_digit(block[48 + i % 4].wrapping_mul(POWERS[i / 4]))),
    };
    let bytes = &block[start..start + 16];
    let power = POWERS[place];
    from_fn(|i| first_digit(bytes[i].wrapping_mul(power)))
}

/// A byte is a fraction in base 3, in 256ths. Multiplying it by 3 pushes its first digit out at the top.
#[inline(always)]
fn first_digit(fraction: u8) -> u8 {
    ((u16::from(fraction) * 3) >> 8) as u8
}
