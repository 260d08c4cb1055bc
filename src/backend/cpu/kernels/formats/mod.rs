//! Unpacks each quantised format to bytes, 32 weights at a time. `quant` describes the layouts.
#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "named as in `DType`")]

mod bundled;
mod iq;
mod k;
mod small;
mod ternary;

pub(super) use self::{bundled::*, iq::*, k::*, small::*, ternary::*};
use super::simd::{Quants, Simd};
use crate::quant::{microscaling::FP4_LEVELS, short_at};

const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// Narrow quants without signs take half the instructions to multiply, so the 4-bit floats are raised by this.
const FP4_ZERO: i8 = 12;
static RAISED_FP4_LEVELS: [i8; 16] = {
    let mut levels = FP4_LEVELS;
    let mut code = 0;
    while code < levels.len() {
        levels[code] += FP4_ZERO;
        code += 1;
    }
    levels
};

/// In bytes. See [`Format::BUNDLED`].
pub(super) const LONGEST_BUNDLE: usize = NVFP4::LAYOUT.bytes;

/// A weight is `scale * quant + offset`. A group is 32 consecutive weights, and a run is 16.
pub(super) trait Format {
    const LAYOUT: Layout;

    /// Whether a block here is a bundle of the format's own, shorter ones, so that a row can end inside it.
    const BUNDLED: bool = false;

    /// Eight of the block's scales and offsets. Only [`Grain::Runs`] has a second `part`.
    ///
    /// With [`Grain::Block`] it takes one block or four, whose factors repeat across the lanes.
    fn factors<S: Simd>(s: S, block: &[u8], part: usize) -> Factors<S>;

    fn quants<S: Simd>(s: S, block: &[u8], group: usize) -> S::Bytes;
}

pub(super) struct Layout {
    /// In a block.
    pub bytes: usize,
    pub grain: Grain,
    pub quants: Quants,
    /// Whether they can be other than zero.
    pub offsets: bool,
}

/// Which weights share a scale.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Grain {
    /// A whole block, which is one group.
    Block,
    /// Each of 8 groups.
    Groups,
    /// Each of 16 runs.
    Runs,
}

pub(super) struct Factors<S: Simd> {
    pub scales: S::Floats,
    pub offsets: S::Floats,
}

impl<S: Simd> Factors<S> {
    #[inline(always)]
    fn plain(s: S, scales: S::Floats) -> Self {
        Self { scales, offsets: s.splat(0.0) }
    }

    /// For quants of which `zero` stands for nothing.
    #[inline(always)]
    fn centred(s: S, scales: S::Floats, zero: f32) -> Self {
        Self { scales, offsets: s.mul(scales, s.splat(-zero)) }
    }
}

/// A group's field of `width` bits, moved to bit `to`. Groups share 32 bytes until these are full.
#[inline(always)]
fn field<S: Simd>(s: S, bytes: &[u8], group: usize, width: usize, to: usize) -> S::Bytes {
    s.move_bits(s.bytes(&bytes[group * width / 8 * 32..]), group * width % 8, to, width)
}

#[inline(always)]
fn half<S: Simd>(s: S, block: &[u8], at: usize) -> S::Floats {
    s.splat_half(short_at(block, at))
}
