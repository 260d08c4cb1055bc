//! Blocks of 32 weights.

use std::array::from_fn;

use super::{FP4_ZERO, Factors, Format, Grain, Layout, Quants, RAISED_FP4_LEVELS, Simd};
use crate::quant::{grids, microscaling, short_at, word_at};

/// The half-precision number at byte `at` of one block, or of each of four.
#[inline(always)]
fn halves<S: Simd, F: Format>(s: S, blocks: &[u8], at: usize) -> S::Floats {
    if blocks.len() == F::LAYOUT.bytes {
        return s.splat_half(short_at(blocks, at));
    }
    s.four_halves_twice(from_fn(|i| short_at(blocks, i * F::LAYOUT.bytes + at)))
}

/// 32 fifth bits, and then 16 bytes of nibbles.
#[inline(always)]
fn five_bits<S: Simd>(s: S, bytes: &[u8]) -> S::Bytes {
    s.add_bytes(s.nibbles(&bytes[4..]), s.move_bits(s.bit_masks(word_at(bytes, 0)), 4, 4, 1))
}

pub struct Q4_0;

impl Format for Q4_0 {
    const LAYOUT: Layout = Layout { bytes: 18, grain: Grain::Block, quants: Quants::Bits(4), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors::centred(s, halves::<S, Self>(s, blocks, 0), 8.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        s.nibbles(&block[2..])
    }
}

pub struct Q4_1;

impl Format for Q4_1 {
    const LAYOUT: Layout = Layout { bytes: 20, grain: Grain::Block, quants: Quants::Bits(4), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors { scales: halves::<S, Self>(s, blocks, 0), offsets: halves::<S, Self>(s, blocks, 2) }
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        s.nibbles(&block[4..])
    }
}

pub struct Q5_0;

impl Format for Q5_0 {
    const LAYOUT: Layout = Layout { bytes: 22, grain: Grain::Block, quants: Quants::Bits(5), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors::centred(s, halves::<S, Self>(s, blocks, 0), 16.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        five_bits(s, &block[2..])
    }
}

pub struct Q5_1;

impl Format for Q5_1 {
    const LAYOUT: Layout = Layout { bytes: 24, grain: Grain::Block, quants: Quants::Bits(5), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors { scales: halves::<S, Self>(s, blocks, 0), offsets: halves::<S, Self>(s, blocks, 2) }
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        five_bits(s, &block[4..])
    }
}

pub struct Q8_0;

impl Format for Q8_0 {
    const LAYOUT: Layout = Layout { bytes: 34, grain: Grain::Block, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors::plain(s, halves::<S, Self>(s, blocks, 0))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        s.bytes(&block[2..])
    }
}

pub struct IQ4_NL;

impl Format for IQ4_NL {
    const LAYOUT: Layout = Layout { bytes: 18, grain: Grain::Block, quants: Quants::Signed, offsets: false };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        Factors::plain(s, halves::<S, Self>(s, blocks, 0))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        s.look_up(&grids::IQ4_LEVELS, s.nibbles(&block[2..]))
    }
}

pub struct MXFP4;

impl Format for MXFP4 {
    const LAYOUT: Layout = Layout { bytes: 17, grain: Grain::Block, quants: Quants::Bits(5), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, blocks: &[u8], _: usize) -> Factors<S> {
        let exponent = |i: usize| usize::from(blocks[i * Self::LAYOUT.bytes % blocks.len()]);
        let scales: [f32; 4] = from_fn(|i| microscaling::MXFP4_SCALES[exponent(i)]);
        Factors::centred(s, s.four_twice(&scales), FP4_ZERO.into())
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], _: usize) -> S::Bytes {
        s.look_up(&RAISED_FP4_LEVELS, s.nibbles(&block[1..]))
    }
}
