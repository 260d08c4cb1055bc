//! Each operation, written as its definition.

use std::ops::Range;

use rayon::prelude::*;

use crate::{
    Result,
    backend::Shard,
    graph::{Pairing, Weight},
    host::ReadGuard,
};

/// A weight whose shards are borrowed for one operation.
pub(super) struct Matrix {
    weight: Weight,
    shards: Vec<(Range<usize>, ReadGuard)>,
}

impl Matrix {
    pub fn borrow(weight: Weight, shards: &[Shard]) -> Result<Self> {
        let shards = shards.iter().map(|shard| Ok((shard.rows.clone(), shard.buffer.host()?.read()?)));
        Ok(Self { weight, shards: shards.collect::<Result<_>>()? })
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut weights = vec![0.0; self.weight.columns];
        self.decode(row, &mut weights);
        weights
    }

    fn decode(&self, row: usize, weights: &mut [f32]) {
        let (rows, bytes) = &self.shards[self.shards.partition_point(|(rows, _)| rows.end <= row)];
        self.weight.dtype.decode(&bytes[(row - rows.start) * self.weight.row_bytes()..], weights);
    }
}

/// Sixteen running sums, which the compiler keeps in vector registers.
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub(super) fn embed(table: &Matrix, tokens: &[u32]) -> Vec<f32> {
    tokens.iter().flat_map(|&token| table.row(token as usize)).collect()
}

pub(super) fn rms_norm(x: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let runs = x.chunks(gain.len()).flat_map(|run| {
        let factor = (dot(run, run) / run.len() as f32 + epsilon).sqrt().recip();
        run.iter().zip(gain).map(move |(x, gain)| x * factor * gain)
    });
    runs.collect()
}

pub(super) fn matmul(x: &[f32], matrix: &Matrix) -> Vec<f32> {
    let Weight { rows, columns, .. } = matrix.weight;
    let tokens = x.len() / columns;
    let mut by_row = vec![0.0; rows * tokens];
    by_row.par_chunks_mut(tokens).enumerate().with_min_len(16).for_each_init(
        || vec![0.0; columns],
        |weights, (row, sums)| {
            matrix.decode(row, weights);
            for (sum, input) in sums.iter_mut().zip(x.chunks(columns)) {
                *sum = dot(weights, input);
            }
        },
    );
    (0..tokens).flat_map(|token| by_row[token..].iter().step_by(tokens).copied()).collect()
}

pub(super) fn angles(positions: Range<usize>, frequencies: &[f32], divisors: Option<&[f32]>) -> Vec<f32> {
    let turns = positions.flat_map(|position| {
        frequencies.iter().enumerate().flat_map(move |(pair, &frequency)| {
            let divisor = divisors.map_or(1.0, |divisors| divisors[pair]);
            let angle = position as f64 * f64::from(frequency) / f64::from(divisor);
            [angle.cos() as f32, angle.sin() as f32]
        })
    });
    turns.collect()
}

pub(super) fn rope(x: &[f32], width: usize, angles: &[f32], rotated: usize, head: usize, pairing: Pairing) -> Vec<f32> {
    let mut out = x.to_vec();
    for (index, (from, to)) in x.chunks(head).zip(out.chunks_mut(head)).enumerate() {
        let turns = &angles[index * head / width * rotated..][..rotated];
        for (pair, &[cos, sin]) in turns.as_chunks().0.iter().enumerate() {
            let (a, b) = match pairing {
                Pairing::Adjacent => (from[2 * pair], from[2 * pair + 1]),
                Pairing::Halves => (from[pair], from[pair + rotated / 2]),
            };
            (to[2 * pair], to[2 * pair + 1]) = (a * cos - b * sin, a * sin + b * cos);
        }
    }
    out
}

pub(super) fn top_k(row: &[f32], count: usize) -> Vec<f32> {
    let key = |index: usize| if row[index].is_nan() { f32::NAN } else { row[index] };
    let best_first = |&a: &usize, &b: &usize| key(b).total_cmp(&key(a)).then(a.cmp(&b));
    let mut indices: Vec<usize> = (0..row.len()).collect();
    indices.select_nth_unstable_by(count - 1, best_first);
    indices[..count].sort_unstable_by(best_first);
    indices[..count].iter().flat_map(|&index| [row[index], index as f32]).collect()
}
