//! Ternary blocks of 256 weights.

use super::{Factors, Format, Grain, Layout, Quants, Simd, field, half};
use crate::quant::ternary::tq1_digits;

pub struct TQ1_0;

impl Format for TQ1_0 {
    const LAYOUT: Layout = Layout { bytes: 54, grain: Grain::Groups, quants: Quants::Bits(2), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        Factors::centred(s, half(s, block, 52), 1.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        s.bytes([tq1_digits(block, 2 * group), tq1_digits(block, 2 * group + 1)].as_flattened())
    }
}

pub struct TQ2_0;

impl Format for TQ2_0 {
    const LAYOUT: Layout = Layout { bytes: 66, grain: Grain::Groups, quants: Quants::Bits(2), offsets: true };

    #[inline(always)]
    fn factors<S: Simd>(s: S, block: &[u8], _: usize) -> Factors<S> {
        Factors::centred(s, half(s, block, 64), 1.0)
    }

    #[inline(always)]
    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes {
        field(s, block, group, 2, 0)
    }
}
