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
