//! Attention for one token, reading the cache where it lies.
//!
//! Positions go by in tiles, under a running softmax. Query heads that share keys take each tile in
//! turn, while it is in the first cache.

use std::array::from_fn;

use super::{
    cache_head::{Head, TILE},
    gate::{exp, soft_cap},
    simd::{Isa, Kernel, Simd},
};
use crate::backend::{CacheType, cpu::cache::Seen};

/// The most query heads in one call.
pub(crate) const MAX_QUERIES: usize = 8;

pub(in crate::backend::cpu) struct Attend<'a> {
    pub head: Head<'a>,
    pub seen: Seen<'a>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// One for each query, or none.
    pub sinks: &'a [f32],
    pub queries: &'a [f32],
    /// Its heads are narrower than the queries if the values lie inside the keys.
    pub out: &'a mut [f32],
}

impl Attend<'_> {
    pub fn run(self, isa: Isa) {
        match self.head.cache_type {
            CacheType::F16 => isa.run(Typed::<16>(self)),
            CacheType::Q8_0 => isa.run(Typed::<8>(self)),
            CacheType::Q4_0 => isa.run(Typed::<4>(self)),
        }
    }
}

struct Typed<'a, const BITS: usize>(Attend<'a>);

impl<const BITS: usize> Kernel for Typed<'_, BITS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Attend { head, seen, scale, soft_cap: cap, sinks, queries, out } = self.0;
        let size = head.columns.len();
        let value_size = out.len() / (queries.len() / size);
        let mut softmaxes = [Softmax { peak: f32::MIN, total: 0.0 }; MAX_QUERIES];
        softmaxes.iter_mut().zip(sinks).for_each(|(softmax, &sink)| *softmax = Softmax { peak: sink, total: 1.0 });
        out.fill(0.0);
        for first in (0..seen.count()).step_by(TILE) {
            let count = TILE.min(seen.count() - first);
            let starts = head.starts(seen, first, count);
            let fours = &starts.as_chunks::<4>().0[..count.div_ceil(4)];
            for &start in &starts[..count] {
                for at in head.bytes::<BITS>().step_by(64) {
                    s.prefetch(head.values, start + at);
                    s.prefetch(head.keys, start + at + TILE * head.row_bytes);
                }
            }
            for ((query, out), softmax) in queries.chunks(size).zip(out.chunks_mut(value_size)).zip(&mut softmaxes) {
                let mut scores = [0.0; TILE];
                for (&starts, scores) in fours.iter().zip(scores.as_chunks_mut().0) {
                    *scores = head.four::<BITS>(head.keys, starts).dots(s, query).map(|dot| dot * scale);
                }
                if let Some(cap) = cap {
                    scores = scores.map(|score| soft_cap(score, cap));
                }
                softmax.advance(&mut scores, count, out);
                for (&starts, &weights) in fours.iter().zip(scores.as_chunks().0) {
                    head.four::<BITS>(head.values, starts).add_weighted(s, weights, out);
                }
            }
        }
        for (out, softmax) in out.chunks_mut(value_size).zip(softmaxes) {
            out.iter_mut().for_each(|out| *out /= softmax.total);
        }
    }
}

/// The scores of [`SelectBlocks`](crate::graph::SelectBlocks) for one token, from block `first` on.
pub(crate) struct ScoreBlocks<'a> {
    pub head: Head<'a>,
    pub block_rows: usize,
    pub first: usize,
    pub queries: &'a [f32],
    pub scores: &'a mut [f32],
}

impl ScoreBlocks<'_> {
    pub fn run(self, isa: Isa) {
        isa.run(self);
    }

    #[inline(always)]
    fn typed<S: Simd, const BITS: usize>(self, s: S) {
        let Self { head, block_rows, first, queries, scores } = self;
        for (scores, first) in scores.chunks_mut(4).zip((first..).step_by(4)) {
            let last_position = |i: usize| (first + i.min(scores.len() - 1) + 1) * block_rows - 1;
            let keys = head.four::<BITS>(head.keys, from_fn(|i| head.rows.row(last_position(i)) * head.row_bytes));
            scores.fill(0.0);
            for query in queries.chunks(head.columns.len()) {
                scores.iter_mut().zip(keys.dots(s, query)).for_each(|(score, dot)| *score += dot.max(0.0));
            }
        }
    }
}

impl Kernel for ScoreBlocks<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.head.cache_type {
            CacheType::F16 => self.typed::<S, 16>(s),
            CacheType::Q8_0 => self.typed::<S, 8>(s),
            CacheType::Q4_0 => self.typed::<S, 4>(s),
        }
    }
}

#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

impl Softmax {
    /// Turns `count` scores into weights and the rest into zeros. Rescales `sums` to any new peak.
    #[inline(always)]
    fn advance(&mut self, scores: &mut [f32; TILE], count: usize, sums: &mut [f32]) {
        let peak = scores[..count].iter().fold(self.peak, |peak, &score| peak.max(score));
        if peak > self.peak {
            let shrink = exp(self.peak - peak);
            sums.iter_mut().for_each(|sum| *sum *= shrink);
            *self = Self { peak, total: self.total * shrink };
        }
        let mut totals = [0.0; 8];
        for (i, score) in scores.iter_mut().enumerate() {
            *score = if i < count { exp(*score - peak) } else { 0.0 };
        }
        for eight in scores.as_chunks::<8>().0 {
            totals = from_fn(|i| totals[i] + eight[i]);
        }
        self.total += totals.iter().sum::<f32>();
    }
}
