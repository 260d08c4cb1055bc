//! I-quants: weights are looked up in a fixed grid, alone or several at once.

use super::{grids, half_at, legacy::nibble, short_at, word_at};

/// Writes a point of a grid, with a sign bit for each weight.
fn write_signed(weights: &mut [f32], point: &[i8], signs: u8, scale: f32) {
    for (i, (weight, &level)) in weights.iter_mut().zip(point).enumerate() {
        *weight = scale * f32::from(if signs >> i & 1 == 1 { -level } else { level });
    }
}

/// Eight signs from the low seven bits: the last makes the number of minus signs even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Nibble `i`, where each byte holds two neighbours.
fn adjacent_nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 2] >> (i % 2 * 4) & 15
}

/// The scale that a few stored bits stand for: 1, 3, 5 and so on.
fn odd(bits: impl Into<u32>) -> f32 {
    (2 * bits.into() + 1) as f32
}

fn write_levels(weights: &mut [f32], nibbles: &[u8], scale: f32) {
    for (i, weight) in weights.iter_mut().enumerate() {
        *weight = scale * f32::from(grids::IQ4_LEVELS[usize::from(nibble(nibbles, i))]);
    }
}

/// Scale, 16 bytes of nibbles.
pub(super) fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    write_levels(out, &block[2..], half_at(block, 0));
}

/// A factor, the upper bit pairs and the low nibbles of 8 scales, 16 bytes of nibbles for each.
pub(super) fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(32).enumerate() {
        let scale = adjacent_nibble(&block[4..], group) | (block[2 + group / 4] >> (group % 4 * 2) & 3) << 4;
        write_levels(weights, &block[8 + 16 * group..], half_at(block, 0) * (f32::from(scale) - 32.0));
    }
}

/// A factor, 64 indices, their ninth bits, 256 signs, 8 scales of 4 bits.
pub(super) fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(4).enumerate() {
        let index = usize::from(block[2 + i]) | usize::from(block[66 + i / 8] >> (i % 8) & 1) << 8;
        let scale = half_at(block, 0) * odd(adjacent_nibble(&block[106..], i / 8));
        write_signed(weights, &grids::IQ3_S[index], adjacent_nibble(&block[74..], i), scale);
    }
}

/// A factor, 64 indices, and for every 32 weights a word of four times 7 signs and a scale.
pub(super) fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(4).enumerate() {
        let word = word_at(block, 66 + i / 8 * 4);
        let signs = even_signs(word >> (i / 2 % 4 * 7)) >> (i % 2 * 4);
        let scale = half_at(block, 0) * odd(word >> 28) / 4.0;
        write_signed(weights, &grids::IQ3_XXS[usize::from(block[2 + i])], signs, scale);
    }
}

/// A factor, 32 indices, 256 signs, the indices' upper bit pairs, 16 scales of 4 bits.
pub(super) fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(8).enumerate() {
        let index = usize::from(block[2 + i]) | usize::from(block[66 + i / 4] >> (i % 4 * 2) & 3) << 8;
        let scale = half_at(block, 0) * odd(adjacent_nibble(&block[74..], i / 2)) / 8.0;
        write_signed(weights, &grids::IQ2_S[index], block[34 + i], scale);
    }
}

/// A factor, 32 shorts of a 9-bit index and 7 signs, 16 scales of 4 bits.
pub(super) fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(8).enumerate() {
        let short = short_at(block, 2 + 2 * i);
        let scale = half_at(block, 0) * odd(adjacent_nibble(&block[66..], i / 2)) / 8.0;
        write_signed(weights, &grids::IQ2_XS[usize::from(short & 511)], even_signs(u32::from(short >> 9)), scale);
    }
}

/// A factor, and for every 32 weights 4 indices and a word of four times 7 signs and a scale.
pub(super) fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(8).enumerate() {
        let group = &block[2 + i / 4 * 8..];
        let word = word_at(group, 4);
        let scale = half_at(block, 0) * odd(word >> 28) / 8.0;
        write_signed(weights, &grids::IQ2_XXS[usize::from(group[i % 4])], even_signs(word >> (i % 4 * 7)), scale);
    }
}

/// Writes a point of -1, 0 and 1, moved up or down by an eighth.
fn write_shifted(weights: &mut [f32], index: usize, down: bool, scale: f32) {
    for (weight, &level) in weights.iter_mut().zip(&grids::IQ1[index]) {
        *weight = scale * (f32::from(level) + if down { -0.125 } else { 0.125 });
    }
}

/// A factor, 32 indices, and for every 32 weights a short: the upper 3 bits of 4 indices, a 3-bit
/// scale, and the direction of the shift.
pub(super) fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    for (i, weights) in out.chunks_exact_mut(8).enumerate() {
        let short = short_at(block, 34 + i / 4 * 2);
        let index = usize::from(block[2 + i]) | usize::from(short >> (i % 4 * 3) & 7) << 8;
        write_shifted(weights, index, short >> 15 == 1, half_at(block, 0) * odd(short >> 12 & 7));
    }
}

/// 32 indices, a nibble for each with its upper 3 bits and its shift, and 4 shorts that each hold
/// four 3-bit scales and a quarter of the factor.
pub(super) fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let shorts = [48, 50, 52, 54].map(|at| short_at(block, at));
    let factor = half::f16::from_bits((0..4).map(|i| shorts[i] >> 12 << (4 * i)).sum()).to_f32();
    for (i, weights) in out.chunks_exact_mut(8).enumerate() {
        let upper = adjacent_nibble(&block[32..], i);
        let index = usize::from(block[i]) | usize::from(upper & 7) << 8;
        write_shifted(weights, index, upper >> 3 == 1, factor * odd(shorts[i / 8] >> (i / 2 % 4 * 3) & 7));
    }
}
