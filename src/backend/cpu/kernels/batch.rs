//! The inputs of a product, in the form that its kernel reads.

use super::{
    ROUNDER,
    simd::{Isa, Kernel, Quants, Simd},
};
use crate::DType;

/// The most tokens in a batch. Their sums stay in the first cache, and their inputs in the second.
pub(crate) const BATCH_TOKENS: usize = 64;

/// From this many tokens on, it pays to transpose the weights.
const PANEL_TOKENS: usize = 4;

/// 32 inputs of one token, as signed bytes.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct Group(pub [u8; 32]);

/// The inputs of some tokens. It keeps its memory from one product to the next.
#[derive(Default)]
pub(crate) struct Batch {
    pub(super) tokens: usize,
    pub(super) columns: usize,
    /// For unquantised weights: each token's row, padded with zeros to a multiple of 8.
    pub(super) floats: Vec<f32>,
    /// For quantised weights: token by token, or for a panel group by group.
    pub(super) groups: Vec<Group>,
    /// What a group's bytes are multiplied by, and the sum of the inputs as so rounded.
    pub(super) scales: Vec<f32>,
    pub(super) sums: Vec<f32>,
    /// The same for each half of a group.
    pub(super) run_scales: Vec<[f32; 2]>,
    pub(super) run_sums: Vec<[f32; 2]>,
}

impl Batch {
    /// Takes up to [`BATCH_TOKENS`] rows of `columns` inputs, for weights of `dtype`.
    pub fn fill<'a>(&mut self, isa: Isa, dtype: DType, columns: usize, rows: impl ExactSizeIterator<Item = &'a [f32]>) {
        (self.tokens, self.columns) = (rows.len(), columns);
        if dtype.is_float() {
            self.floats.clear();
            for row in rows {
                self.floats.extend_from_slice(row);
                self.floats.resize(self.floats.len().next_multiple_of(8), 0.0);
            }
            return;
        }
        let groups = self.tokens * columns / 32;
        if self.groups.len() < groups {
            self.groups.resize(groups, Group::default());
            self.scales.resize(groups, 0.0);
            self.sums.resize(groups, 0.0);
            self.run_scales.resize(groups, [0.0; 2]);
            self.run_sums.resize(groups, [0.0; 2]);
        }
        for (token, row) in rows.enumerate() {
            isa.run(Quantise { batch: self, token, row });
        }
    }

    pub(super) fn is_panel(&self) -> bool {
        self.tokens >= PANEL_TOKENS
    }
}

struct Quantise<'a> {
    batch: &'a mut Batch,
    token: usize,
    row: &'a [f32],
}

impl Kernel for Quantise<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { batch, token, row } = self;
        let (first, stride) = if batch.is_panel() { (token, batch.tokens) } else { (token * row.len() / 32, 1) };
        for (group, numbers) in row.as_chunks::<32>().0.iter().enumerate() {
            let at = first + group * stride;
            // Compared as integers NaN is the largest, and so it reaches the results.
            let mut peak = 1e-30f32.to_bits();
            for number in numbers {
                peak = peak.max(number.abs().to_bits());
            }
            let (scale, inverse) = (f32::from_bits(peak) / 127.0, 127.0 / f32::from_bits(peak));
            let bytes = &mut batch.groups[at].0;
            for (byte, number) in bytes.iter_mut().zip(numbers) {
                *byte = (number * inverse + ROUNDER).to_bits() as u8;
            }
            let quads = s.lanes(s.dot(Quants::Bits(1), &[s.repeat_word(0x0101_0101)], &[s.bytes(bytes)]));
            let run_sums = [0, 4].map(|i| scale * ((quads[i] + quads[i + 1]) + (quads[i + 2] + quads[i + 3])));
            (batch.scales[at], batch.sums[at]) = (scale, run_sums[0] + run_sums[1]);
            (batch.run_scales[at], batch.run_sums[at]) = ([scale; 2], run_sums);
        }
    }
}
