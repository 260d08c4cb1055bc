//! Quantised weights times many tokens.
//!
//! A group of 8 rows is unpacked once, and transposed so that each lane holds one row. A token then
//! needs no sums across lanes, and one multiply-add in `f32` for all 8 rows.

use std::array::from_fn;

use super::{
    BATCH_TOKENS, Batch, Product,
    formats::{Format, Grain, LONGEST_BUNDLE},
    padded,
    simd::{Kernel, Simd},
};

const ROWS: usize = 8;

pub(super) struct Panels<'a, F>(pub F, pub Product<'a>);

impl<F: Format> Kernel for Panels<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let row_bytes = self.1.row_bytes();
        let Product { weights, batch, out, stride, .. } = self.1;
        let mut sums = [s.splat(0.0); BATCH_TOKENS];
        let sums = &mut sums[..batch.tokens];
        for (index, panel) in weights.chunks(ROWS * row_bytes).enumerate() {
            let rows = panel.len() / row_bytes;
            // Rows past the end repeat the last.
            let starts: [usize; ROWS] = from_fn(|row| row.min(rows - 1) * row_bytes);
            sums.fill(s.splat(0.0));
            for block in 0..row_bytes / F::LAYOUT.bytes {
                for line in 0..(ROWS * F::LAYOUT.bytes).div_ceil(64) {
                    s.prefetch(panel, ROWS * (row_bytes + block * F::LAYOUT.bytes) + 64 * line);
                }
                let blocks = starts.map(|start| &panel[start + block * F::LAYOUT.bytes..][..F::LAYOUT.bytes]);
                add_blocks::<S, F>(s, blocks, block, batch, sums);
            }
            let rest = row_bytes % F::LAYOUT.bytes;
            if F::BUNDLED && rest > 0 {
                let bundles =
                    starts.map(|start| padded::<_, LONGEST_BUNDLE>(&panel[start + row_bytes - rest..][..rest]));
                add_blocks::<S, F>(s, from_fn(|row| &bundles[row][..]), row_bytes / F::LAYOUT.bytes, batch, sums);
            }
            for (token, &sums) in sums.iter().enumerate() {
                out[token * stride + index * ROWS..][..rows].copy_from_slice(&s.lanes(sums)[..rows]);
            }
        }
    }
}

/// Adds the products of one block of each row, the `index`th.
#[inline(always)]
fn add_blocks<S: Simd, F: Format>(s: S, blocks: [&[u8]; ROWS], index: usize, batch: &Batch, sums: &mut [S::Floats]) {
    let (groups, parts) = match F::LAYOUT.grain {
        Grain::Block => (1, 1),
        Grain::Groups => (8, 1),
        Grain::Runs => (8, 2),
    };
    let (mut scales, mut offsets) = ([[[0.0; 8]; 2]; ROWS], [[[0.0; 8]; 2]; ROWS]);
    for row in 0..ROWS {
        for part in 0..parts {
            let factors = F::factors(s, &blocks[row][..F::LAYOUT.bytes], part);
            (scales[row][part], offsets[row][part]) = (s.lanes(factors.scales), s.lanes(factors.offsets));
        }
    }
    let in_row = if F::BUNDLED { groups.min(batch.columns / 32 - index * groups) } else { groups };
    for group in 0..in_row {
        let zero = s.splat(0.0);
        let mut weights = Transposed { quants: [s.repeat_word(0); ROWS], scales: [zero; 2], offsets: [zero; 2] };
        for (quants, block) in weights.quants.iter_mut().zip(blocks) {
            *quants = F::quants(s, &block[..F::LAYOUT.bytes], group);
        }
        weights.quants = s.transpose(weights.quants);
        for part in 0..parts {
            let across = |factors: &[[[f32; 8]; 2]; ROWS]| -> [f32; ROWS] {
                from_fn(|row| factors[row].as_flattened()[group * parts + part])
            };
            (weights.scales[part], weights.offsets[part]) = (s.floats(&across(&scales)), s.floats(&across(&offsets)));
        }
        add_group::<S, F>(s, &weights, (index * groups + group) * sums.len(), batch, sums);
    }
}

/// One group of each row. Vector `i` of the quants holds columns `4i..4i + 4`.
struct Transposed<S: Simd> {
    quants: [S::Bytes; 8],
    /// For each run, or only the first for the whole group.
    scales: [S::Floats; 2],
    offsets: [S::Floats; 2],
}

/// `first` is where the tokens' groups start in the batch.
#[inline(always)]
fn add_group<S: Simd, F: Format>(s: S, weights: &Transposed<S>, first: usize, batch: &Batch, sums: &mut [S::Floats]) {
    let (Transposed { quants, scales, offsets }, tokens) = (weights, sums.len());
    let (groups, x_scales) = (&batch.groups[first..][..tokens], &batch.scales[first..][..tokens]);
    let (x_sums, x_run_sums) = (&batch.sums[first..][..tokens], &batch.run_sums[first..][..tokens]);
    for token in 0..tokens {
        let mut inputs = [s.repeat_word(0); 8];
        for (input, &word) in inputs.iter_mut().zip(groups[token].0.as_chunks().0) {
            *input = s.repeat_word(u32::from_le_bytes(word));
        }
        let mut sum = sums[token];
        let scaled = if F::LAYOUT.grain == Grain::Runs {
            if F::LAYOUT.offsets {
                sum = s.mul_add(offsets[0], s.splat(x_run_sums[token][0]), sum);
                sum = s.mul_add(offsets[1], s.splat(x_run_sums[token][1]), sum);
            }
            let first = s.mul(s.dot(F::LAYOUT.quants, &quants[..4], &inputs[..4]), scales[0]);
            s.mul_add(s.dot(F::LAYOUT.quants, &quants[4..], &inputs[4..]), scales[1], first)
        } else {
            if F::LAYOUT.offsets {
                sum = s.mul_add(offsets[0], s.splat(x_sums[token]), sum);
            }
            s.mul(s.dot(F::LAYOUT.quants, quants, &inputs), scales[0])
        };
        sums[token] = s.mul_add(scaled, s.splat(x_scales[token]), sum);
    }
}
