//! I-quants in blocks of 256.

use std::array::from_fn;

use super::{EACH_BYTE, Factors, Format, Grain, Layout, Quants, Simd, half};
use crate::quant::{grids, long_at, short_at, word_at};

/// Seven signs, with the eighth that makes the number of minus signs even.
static EVEN_SIGNS: [u8; 128] = {
    let (mut signs, mut seven) = ([0; 128], 0u8);
    while seven < 128 {
        signs[seven as usize] = seven | (seven.count_ones() as u8 & 1) << 7;
        seven += 1;
    }
    signs
};

/// The signs of a group, from fields of 7 bits that start `stride` bits apart.
#[inline(always)]
fn even_signs(bits: u64, stride: usize) -> u32 {
    u32::from_le_bytes(from_fn(|i| EVEN_SIGNS[(bits >> (stride * i)) as usize & 127]))
}

/// Gives each of 8 fields of `width` bits a byte of its own.
#[inline(always)]
fn spread_fields(bits: u32, width: usize) -> u64 {
    let halve = |bits: u64, fields: usize, copies: u64| {
        let mask = ((1 << (fields * width)) - 1) * copies;
        bits & mask | (bits >> (fields * width) & mask) << (8 * fields)
    };
    halve(halve(halve(bits.into(), 4, 1), 2, 0x0000_0001_0000_0001), 1, 0x0001_0001_0001_0001)
}

/// Gathers the high nibbles of 8 bytes that lie `stride` apart.
#[inline(always)]
fn high_nibbles(bytes: &[u8], stride: usize) -> u64 {
    u64::from_le_bytes(from_fn(|i| bytes[stride * i])) >> 4 & (15 * EACH_BYTE)
}

/// `factor * unit * (2 * scale + 1)`, for the scale in each byte.
#[inline(always)]
fn odd_scales<S: Simd>(s: S, factor: S::Floats, unit: f32, scales: u64) -> Factors<S> {
    Factors::plain(s, s.mul(s.mul(factor, s.splat(unit)), s.widen_bytes(2 * scales + EACH_BYTE)))
}

#[inline(always)]
fn points<S: Simd>(s: S, points: [[i8; 8]; 4]) -> S::Bytes {
    s.join_longs(bytemuck::cast(points))
}

#[inline(always)]
fn signed_points<S: Simd>(s: S, magnitudes: impl bytemuck::Pod, signs: u32) -> S::Bytes {
    s.negate_where(points(s, bytemuck::cast(magnitudes)), s.bit_masks(signs))
}

/// In eighths: 8 times each level, plus a shift of 1 or -1.
#[inline(always)]
fn shifted_points<S: Simd>(s: S, indices: [usize; 4], shifts: S::Bytes) -> S::Bytes {
    s.add_bytes(s.move_bits(points(s, indices.map(|index| grids::IQ1[index])), 0, 3, 5), shifts)
}

#[inline(always)]
fn shift(down: bool) -> u64 {
    if down { u64::MAX } else { EACH_BYTE }
}

pub struct IQ4_XS;

impl Format for IQ4_XS {
    const LAYOUT: Layout = Layout { bytes: 136, grain: Grain::Groups, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        let scales = spread_fields(word_at(block, 4), 4) | spread_fields(short_at(block, 2).into(), 2) << 4;
        Factors::plain(s, s.mul(half(s, block, 0), s.add(s.widen_bytes(scales), s.splat(-32.0))))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        s.look_up(&grids::IQ4_LEVELS, s.nibbles(&block[8 + 16 * group..]))
    }
}

pub struct IQ3_S;

impl Format for IQ3_S {
    const LAYOUT: Layout = Layout { bytes: 110, grain: Grain::Groups, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 1.0, spread_fields(word_at(block, 106), 4))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let (indices, ninths) = (&block[2 + 8 * group..][..8], usize::from(block[66 + group]));
        let magnitudes: [_; 8] = from_fn(|i| grids::IQ3_S[usize::from(indices[i]) | ninths << (8 - i) & 256]);
        signed_points(s, magnitudes, word_at(block, 74 + 4 * group))
    }
}

pub struct IQ3_XXS;

impl Format for IQ3_XXS {
    const LAYOUT: Layout = Layout { bytes: 98, grain: Grain::Groups, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 0.25, high_nibbles(&block[69..], 4))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let indices = &block[2 + 8 * group..][..8];
        let magnitudes: [_; 8] = from_fn(|i| grids::IQ3_XXS[usize::from(indices[i])]);
        signed_points(s, magnitudes, even_signs(word_at(block, 66 + 4 * group).into(), 7))
    }
}

pub struct IQ2_S;

impl Format for IQ2_S {
    const LAYOUT: Layout = Layout { bytes: 82, grain: Grain::Runs, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 0.125, spread_fields(word_at(block, 74 + 4 * part), 4))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let (indices, upper) = (&block[2 + 4 * group..][..4], usize::from(block[66 + group]));
        let magnitudes: [_; 4] = from_fn(|i| grids::IQ2_S[usize::from(indices[i]) | upper << (8 - 2 * i) & 0x300]);
        signed_points(s, magnitudes, word_at(block, 34 + 4 * group))
    }
}

pub struct IQ2_XS;

impl Format for IQ2_XS {
    const LAYOUT: Layout = Layout { bytes: 74, grain: Grain::Runs, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 0.125, spread_fields(word_at(block, 66 + 4 * part), 4))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let shorts = long_at(block, 2 + 8 * group);
        let magnitudes: [_; 4] = from_fn(|i| grids::IQ2_XS[(shorts >> (16 * i)) as usize & 511]);
        signed_points(s, magnitudes, even_signs(shorts >> 9, 16))
    }
}

pub struct IQ2_XXS;

impl Format for IQ2_XXS {
    const LAYOUT: Layout = Layout { bytes: 66, grain: Grain::Groups, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 0.125, high_nibbles(&block[9..], 8))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let bytes = &block[2 + 8 * group..][..8];
        let magnitudes: [_; 4] = from_fn(|i| grids::IQ2_XXS[usize::from(bytes[i])]);
        signed_points(s, magnitudes, even_signs(word_at(bytes, 4).into(), 7))
    }
}

pub struct IQ1_S;

impl Format for IQ1_S {
    const LAYOUT: Layout = Layout { bytes: 50, grain: Grain::Groups, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        odd_scales(s, half(s, block, 0), 0.125, high_nibbles(&block[35..], 2) & (7 * EACH_BYTE))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let (low, rest) = (&block[2 + 4 * group..][..4], usize::from(short_at(block, 34 + 2 * group)));
        let indices = from_fn(|i| usize::from(low[i]) | (rest >> (3 * i) & 7) << 8);
        shifted_points(s, indices, s.repeat_word(shift(rest >> 15 == 1) as u32))
    }
}

pub struct IQ1_M;

impl Format for IQ1_M {
    const LAYOUT: Layout = Layout { bytes: 56, grain: Grain::Runs, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        let (tail, own) = (long_at(block, 48), word_at(block, 48 + 4 * part));
        let factor = tail >> 12 & 0xf | tail >> 24 & 0xf0 | tail >> 36 & 0xf00 | tail >> 48 & 0xf000;
        odd_scales(s, s.splat_half(factor as u16), 0.125, spread_fields(own & 0xfff | own >> 16 << 12, 3))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let (low, rest) = (&block[4 * group..][..4], usize::from(short_at(block, 32 + 2 * group)));
        let indices = from_fn(|i| usize::from(low[i]) | (rest >> (4 * i) & 7) << 8);
        shifted_points(s, indices, s.join_longs(from_fn(|i| shift(rest >> (4 * i) & 8 != 0))))
    }
}
