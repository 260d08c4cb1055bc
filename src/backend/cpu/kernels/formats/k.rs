//! K-quants.

use super::{EACH_BYTE, Factors, Format, Grain, Layout, Quants, Simd, field, half};
use crate::quant::{long_at, word_at};

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// The factors of `scales` and `minima` start at byte `at`.
#[inline(always)]
fn with_minima<S: Simd>(s: S, block: &[u8], at: usize, [scales, minima]: [S::Floats; 2]) -> Factors<S> {
    let minima = s.mul(half(s, block, at + 2), minima);
    Factors { scales: s.mul(half(s, block, at), scales), offsets: s.mul(minima, s.splat(-1.0)) }
}

pub struct Q2_K;

impl Format for Q2_K {
    const LAYOUT: Layout = Layout { bytes: 84, grain: Grain::Runs, quants: Quants::Bits(2), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        let both = long_at(block, 8 * part);
        with_minima(s, block, 80, [s.widen_bytes(both & (15 * EACH_BYTE)), s.widen_bytes(both >> 4 & (15 * EACH_BYTE))])
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        field(s, &block[16..], group, 2, 0)
    }
}

pub struct Q3_K;

impl Format for Q3_K {
    const LAYOUT: Layout = Layout { bytes: 110, grain: Grain::Runs, quants: Quants::Bits(3), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        let (low, high) = (long_at(block, 96) >> (4 * part), word_at(block, 104) >> (4 * part));
        let scales = s.widen_bytes(low & (15 * EACH_BYTE) | (join(high, high >> 2) & (3 * EACH_BYTE)) << 4);
        Factors::centred(s, s.mul(half(s, block, 108), s.add(scales, s.splat(-32.0))), 4.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        s.add_bytes(field(s, &block[32..], group, 2, 0), field(s, block, group, 1, 2))
    }
}

pub struct Q4_K;

impl Format for Q4_K {
    const LAYOUT: Layout = Layout { bytes: 144, grain: Grain::Groups, quants: Quants::Bits(4), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        with_minima(s, block, 0, s.scales_and_minima(block))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        field(s, &block[16..], group, 4, 0)
    }
}

pub struct Q5_K;

impl Format for Q5_K {
    const LAYOUT: Layout = Layout { bytes: 176, grain: Grain::Groups, quants: Quants::Bits(5), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        with_minima(s, block, 0, s.scales_and_minima(block))
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        s.add_bytes(field(s, &block[48..], group, 4, 0), field(s, &block[16..], group, 1, 4))
    }
}

pub struct Q6_K;

impl Format for Q6_K {
    const LAYOUT: Layout = Layout { bytes: 210, grain: Grain::Runs, quants: Quants::Bits(6), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S> {
        Factors::centred(s, s.mul(half(s, block, 208), s.widen_bytes(long_at(block, 192 + 8 * part))), 32.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        let nibbles = s.move_bits(s.bytes(&block[group / 4 * 64 + group % 2 * 32..]), group / 2 % 2 * 4, 0, 4);
        s.add_bytes(nibbles, field(s, &block[128..], group, 2, 4))
    }
}
