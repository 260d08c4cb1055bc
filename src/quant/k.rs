//! K-quants: blocks of 256 weights, in groups whose scales are themselves quantised.

use super::half_at;

/// The 6-bit scale and minimum of one of 8 groups, packed in 12 bytes.
fn scale_and_minimum(packed: &[u8], group: usize) -> (f32, f32) {
    let (scale, minimum) = if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        let low = packed[group + 4];
        (low & 15 | packed[group - 4] >> 6 << 4, low >> 4 | packed[group] >> 6 << 4)
    };
    (scale.into(), minimum.into())
}

/// Weight `i` of 256: each 32 bytes hold 128 weights, the lowest bit pairs first.
fn bit_pair(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3
}

/// Weight `i` of 256, in 32 bytes whose lowest bits come first.
fn bit(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 32] >> (i / 32) & 1
}

/// 16 bytes of a 4-bit scale and minimum, 64 of bit pairs, two half-precision factors.
pub(super) fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(16).enumerate() {
        let scale = half_at(block, 80) * f32::from(block[group] & 15);
        let minimum = half_at(block, 82) * f32::from(block[group] >> 4);
        for (i, weight) in (16 * group..).zip(weights) {
            *weight = scale * f32::from(bit_pair(&block[16..], i)) - minimum;
        }
    }
}

/// 32 bytes of third bits, 64 of bit pairs, the low nibbles and the upper bit pairs of 16 scales,
/// a half-precision factor.
pub(super) fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(16).enumerate() {
        let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        let scale = half_at(block, 108) * (f32::from(low | high << 4) - 32.0);
        for (i, weight) in (16 * group..).zip(weights) {
            *weight = scale * (f32::from(bit_pair(&block[32..], i) | bit(block, i) << 2) - 4.0);
        }
    }
}

/// Two half-precision factors, 12 bytes of scales and minima, 128 bytes of nibbles.
/// Two groups of 32 share 32 bytes.
pub(super) fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(32).enumerate() {
        let (scale, minimum) = scale_and_minimum(&block[4..16], group);
        let (scale, minimum) = (scale * half_at(block, 0), minimum * half_at(block, 2));
        for (weight, byte) in weights.iter_mut().zip(&block[16 + group / 2 * 32..]) {
            *weight = scale * f32::from(byte >> (group % 2 * 4) & 15) - minimum;
        }
    }
}

/// As Q4_K, with 32 bytes of fifth bits before the nibbles.
pub(super) fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(32).enumerate() {
        let (scale, minimum) = scale_and_minimum(&block[4..16], group);
        let (scale, minimum) = (scale * half_at(block, 0), minimum * half_at(block, 2));
        for (i, (weight, byte)) in (32 * group..).zip(weights.iter_mut().zip(&block[48 + group / 2 * 32..])) {
            *weight = scale * f32::from(byte >> (group % 2 * 4) & 15 | bit(&block[16..], i) << 4) - minimum;
        }
    }
}

/// 128 bytes of low nibbles, 64 of upper bit pairs, 16 signed scales, a half-precision factor.
/// Each half of the block is four quarters of 32 weights.
pub(super) fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    for (group, weights) in out.chunks_exact_mut(16).enumerate() {
        let (half, quarter, start) = (group / 8, group / 2 % 4, group % 2 * 16);
        let low = &block[half * 64 + quarter % 2 * 32 + start..];
        let high = &block[128 + half * 32 + start..];
        let scale = half_at(block, 208) * f32::from(block[192 + group] as i8);
        for (i, weight) in weights.iter_mut().enumerate() {
            let bits = low[i] >> (quarter / 2 * 4) & 15 | (high[i] >> (quarter * 2) & 3) << 4;
            *weight = scale * (f32::from(bits) - 32.0);
        }
    }
}
