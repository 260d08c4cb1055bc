//! Shares a matrix product among the threads.

use std::ops::Range;

use super::Context;
use crate::{
    backend::cpu::{
        kernels::{BATCH_TOKENS, Batch, Product},
        matrix::Matrix,
    },
    graph::Weight,
};

/// The bytes of weights in one share, times its tokens. A smaller share is not worth handing over,
/// and a larger one leaves the other threads waiting at the end.
const SHARE: Range<usize> = 16 << 10..1 << 20;
const SHARES_A_THREAD: usize = 4;
/// Shares are whole panels of the kernels.
const ROW_GRAIN: usize = 8;

/// Rows of inputs in batches, each of which goes through one matrix of a stack.
#[derive(Default)]
pub(super) struct Products {
    /// For each batch, the index of its matrix, and its rows.
    spans: Vec<(usize, Range<usize>)>,
    /// At least as many, with the memory of earlier products.
    batches: Vec<Batch>,
    /// Results, share after share.
    staged: Vec<f32>,
}

impl Products {
    /// Takes the index of each matrix that is used, with how many consecutive rows go through it.
    pub fn arrange(&mut self, matrices: impl IntoIterator<Item = (usize, usize)>) {
        self.spans.clear();
        let mut next = 0;
        for (matrix, rows) in matrices {
            for length in (0..rows).step_by(BATCH_TOKENS).map(|done| BATCH_TOKENS.min(rows - done)) {
                self.spans.push((matrix, next..next + length));
                next += length;
            }
        }
        self.batches.resize_with(self.batches.len().max(self.spans.len()), Batch::default);
    }

    /// Reads the inputs. They then serve every weight that is quantised, or not, as `weight` is.
    pub fn fill<'a>(&mut self, cx: Context, weight: Weight, row: impl Fn(usize) -> &'a [f32] + Sync) {
        let shares = self.spans.len().min(self.rows() * weight.columns / SHARE.start);
        cx.team.each(shares, self.spans.iter().zip(&mut self.batches), |((_, rows), batch)| {
            batch.fill(cx.isa, weight.dtype, weight.columns, rows.clone().map(&row));
        });
    }

    /// Writes a row of `width` for each row of inputs. Each matrix of `stack` has that many rows.
    pub fn multiply(&mut self, cx: Context, stack: &Matrix, width: usize, out: &mut [f32]) {
        let (rows, spans) = (self.rows(), &self.spans);
        if rows == 0 {
            return;
        }
        let row_cost = stack.weight.row_bytes() * rows.div_ceil(spans.len());
        let even = (width * spans.len()).div_ceil(SHARES_A_THREAD * cx.team.threads);
        let share =
            even.clamp(SHARE.start.div_ceil(row_cost), SHARE.end.div_ceil(row_cost)).next_multiple_of(ROW_GRAIN);
        let firsts = || (0..width).step_by(share);

        // A share writes all its results side by side. For single tokens that is their final order.
        let in_order = rows == spans.len() || share >= width;
        if !in_order && self.staged.len() < out.len() {
            self.staged.resize(out.len(), 0.0);
        }
        let mut rest = if in_order { &mut *out } else { &mut self.staged[..] };
        let shares = spans.iter().zip(&self.batches).flat_map(|batch| firsts().map(move |first| (batch, first)));
        let shares = shares.map_while(|(((matrix, rows), batch), first)| {
            let (start, length) = (matrix * width + first, share.min(width - first));
            Some((batch, start..start + length, rest.split_off_mut(..rows.len() * length)?))
        });
        cx.team.each(spans.len() * firsts().len(), shares, |(batch, rows, out)| {
            for (first, weights) in stack.pieces(rows.clone()) {
                let (dtype, out) = (stack.weight.dtype, &mut out[first - rows.start..]);
                Product { dtype, weights, batch, out, stride: rows.len() }.run(cx.isa);
            }
        });
        if !in_order {
            cx.team.each_row(out, width, |row, out| {
                let (_, rows) = &spans[spans.partition_point(|(_, rows)| rows.end <= row)];
                let shares = self.staged[rows.start * width..rows.end * width].chunks(rows.len() * share);
                for (out, staged) in out.chunks_mut(share).zip(shares) {
                    out.copy_from_slice(&staged[(row - rows.start) * out.len()..][..out.len()]);
                }
            });
        }
    }

    fn rows(&self) -> usize {
        self.spans.last().map_or(0, |(_, rows)| rows.end)
    }
}
