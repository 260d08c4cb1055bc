//! Blocks of 64 or 128 weights, which the kernels take in bundles of 256 weights.

use std::array::from_fn;

use super::{FP4_ZERO, Factors, Format, Grain, Layout, Quants, RAISED_FP4_LEVELS, Simd};
use crate::quant::{long_at, microscaling, short_at, word_at};

pub struct Q1_0;

impl Format for Q1_0 {
    const LAYOUT: Layout = Layout { bytes: 2 * 18, grain: Grain::Groups, quants: Quants::Bits(2), offsets: true };
    const BUNDLED: bool = true;

    #[inline(always)]
    fn factors<S: Simd>(s: S, bundle: &[u8], _: usize) -> Factors<S> {
        let scales = s.four_halves_twice([short_at(bundle, 0), short_at(bundle, 18), 0, 0]);
        Factors::centred(s, s.permute(scales, [0, 0, 0, 0, 1, 1, 1, 1]), 1.0)
    }

    /// 0 for minus, and 2 for plus.
    #[inline(always)]
    fn quants<S: Simd>(s: S, bundle: &[u8], group: usize) -> S::Bytes {
        let bits = word_at(bundle, group / 4 * 18 + 2 + group % 4 * 4);
        s.move_bits(s.bit_masks(bits), 1, 1, 1)
    }
}

pub struct Q2_0;

impl Format for Q2_0 {
    const LAYOUT: Layout = Layout { bytes: 4 * 18, grain: Grain::Groups, quants: Quants::Bits(2), offsets: true };
    const BUNDLED: bool = true;

    #[inline(always)]
    fn factors<S: Simd>(s: S, bundle: &[u8], _: usize) -> Factors<S> {
        let scales = s.four_halves_twice(from_fn(|block| short_at(bundle, 18 * block)));
        Factors::centred(s, s.permute(scales, [0, 0, 1, 1, 2, 2, 3, 3]), 1.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, bundle: &[u8], group: usize) -> S::Bytes {
        s.bit_pairs(long_at(bundle, group / 2 * 18 + 2 + group % 2 * 8))
    }
}

pub struct NVFP4;

impl Format for NVFP4 {
    const LAYOUT: Layout = Layout { bytes: 4 * 36, grain: Grain::Runs, quants: Quants::Bits(5), offsets: true };
    const BUNDLED: bool = true;

    #[inline(always)]
    fn factors<S: Simd>(s: S, bundle: &[u8], part: usize) -> Factors<S> {
        let blocks = &bundle[72 * part..][..72];
        let scales: [f32; 8] = from_fn(|run| microscaling::NVFP4_SCALES[usize::from(blocks[run / 4 * 36 + run % 4])]);
        Factors::centred(s, s.floats(&scales), FP4_ZERO.into())
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, bundle: &[u8], group: usize) -> S::Bytes {
        let at = group / 2 * 36 + 4 + group % 2 * 16;
        let first = long_at(bundle, at);
        let second = long_at(bundle, at + 8);
        let nibbles = s.move_bits(s.join_longs([first, first >> 4, second, second >> 4]), 0, 0, 4);
        s.look_up(&RAISED_FP4_LEVELS, nibbles)
    }
}
