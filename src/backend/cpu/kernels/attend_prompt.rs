//! Attention for many queries that share their keys, as those of a prompt do.
//!
//! Each query has a lane of its own. A tile of the cache is widened once for all of them, and nothing is summed
//! across lanes.

use std::ops::Range;

use super::{
    cache_head::{Head, TILE},
    gate::{exp, soft_cap},
    simd::{Isa, Kernel, Simd},
};

/// The most queries in one call. Four sums for each, and their operands, fill 16 registers.
pub(crate) const PROMPT_QUERIES: usize = 24;

/// A number for each query.
type Lanes = [f32; PROMPT_QUERIES];

/// One head of one token.
pub(crate) struct Query<'a> {
    pub numbers: &'a [f32],
    /// The positions that it attends to.
    pub seen: Range<usize>,
    pub scale: f32,
    pub sink: Option<f32>,
    pub out: &'a mut [f32],
}

pub(crate) struct AttendPrompt<'a> {
    pub head: Head<'a>,
    pub soft_cap: Option<f32>,
    /// At least one, in the order of their positions.
    pub queries: Vec<Query<'a>>,
}

impl AttendPrompt<'_> {
    pub fn run(self, isa: Isa) {
        isa.run(self);
    }
}

impl Kernel for AttendPrompt<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let AttendPrompt { head, soft_cap: cap, queries } = self;
        let size = head.columns.len();
        let by_dimension = transposed(&queries, size);
        let mut softmax = Softmax::new(&queries);
        let mut sums = vec![[0.0; PROMPT_QUERIES]; queries[0].out.len()];
        let mut rows = vec![0.0; TILE * size];
        let all_seen = queries[0].seen.start..queries[queries.len() - 1].seen.end;

        // Tiles start at multiples of their size, so that no query's result depends on the others.
        for start in (all_seen.start / TILE * TILE..all_seen.end).step_by(TILE) {
            let positions = start.max(all_seen.start)..all_seen.end.min(start + TILE);
            let count = positions.len();
            let mut scores = [[0.0; PROMPT_QUERIES]; TILE];
            head.widen(s, head.keys, positions.clone(), &mut rows);
            for (keys, scores) in rows.chunks_exact(4 * size).zip(&mut scores.as_chunks_mut().0[..count.div_ceil(4)]) {
                let [a, b, c, d] = [0, 1, 2, 3].map(|key| keys[key * size..][..size].iter());
                let dimensions = a.zip(b).zip(c).zip(d).map(|(((a, b), c), d)| [a, b, c, d]);
                add_products(s, dimensions.zip(&by_dimension), scores);
            }
            let scores = &mut scores[..count];
            if let Some(cap) = cap {
                scores.as_flattened_mut().iter_mut().for_each(|score| *score = soft_cap(*score, cap));
            }
            softmax.advance(positions.start, scores, &mut sums);
            head.widen(s, head.values, positions, &mut rows);
            for (four, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                let values = rows.chunks_exact(size).map(|row| row.as_chunks::<4>().0[four].each_ref());
                add_products(s, values.zip(&*scores), sums);
            }
        }
        for (lane, query) in queries.into_iter().enumerate() {
            query.out.iter_mut().zip(&sums).for_each(|(out, sums)| *out = sums[lane] / softmax.totals[lane]);
        }
    }
}

/// Each dimension of all queries, times their scales.
fn transposed(queries: &[Query<'_>], size: usize) -> Vec<Lanes> {
    let mut dimensions = vec![[0.0; PROMPT_QUERIES]; size];
    for (lane, query) in queries.iter().enumerate() {
        dimensions.iter_mut().zip(query.numbers).for_each(|(lanes, number)| lanes[lane] = number * query.scale);
    }
    dimensions
}

/// A term has a factor for each of the four sums, and lanes that all of them take.
#[inline(always)]
fn add_products<'a, S: Simd>(s: S, terms: impl Iterator<Item = ([&'a f32; 4], &'a Lanes)>, sums: &mut [Lanes; 4]) {
    let mut held = [[s.splat(0.0); 3]; 4];
    unrolled!(sum in [0, 1, 2, 3] {
        unrolled!(part in [0, 1, 2] { held[sum][part] = s.floats(&sums[sum][8 * part..]) });
    });
    for (factors, lanes) in terms {
        let lanes = [s.floats(lanes), s.floats(&lanes[8..]), s.floats(&lanes[16..])];
        unrolled!(sum in [0, 1, 2, 3] {
            let factor = s.splat(*factors[sum]);
            unrolled!(part in [0, 1, 2] { held[sum][part] = s.mul_add(factor, lanes[part], held[sum][part]) });
        });
    }
    unrolled!(sum in [0, 1, 2, 3] {
        unrolled!(part in [0, 1, 2] { sums[sum].as_chunks_mut().0[part] = s.lanes(held[sum][part]) });
    });
}

/// The running softmax of each query.
struct Softmax {
    peaks: Lanes,
    totals: Lanes,
    /// The first position that it sees, and the one after its last. Positions are exact in `f32`.
    firsts: Lanes,
    ends: Lanes,
}

impl Softmax {
    fn new(queries: &[Query<'_>]) -> Self {
        let zeros = [0.0; PROMPT_QUERIES];
        let mut it = Self { peaks: [f32::MIN; PROMPT_QUERIES], totals: zeros, firsts: zeros, ends: zeros };
        for (lane, query) in queries.iter().enumerate() {
            it.firsts[lane] = query.seen.start as f32;
            it.ends[lane] = query.seen.end as f32;
            if let Some(sink) = query.sink {
                it.peaks[lane] = sink;
                it.totals[lane] = 1.0;
            }
        }
        it
    }

    /// Turns the scores of the positions from `first` on into weights. Rescales `sums` to any new peaks.
    #[inline(always)]
    fn advance(&mut self, first: usize, scores: &mut [Lanes], sums: &mut [Lanes]) {
        let mut peaks = self.peaks;
        for (index, scores) in scores.iter_mut().enumerate() {
            let position = (first + index) as f32;
            for lane in 0..PROMPT_QUERIES {
                let is_seen = (self.firsts[lane] <= position) & (position < self.ends[lane]);
                scores[lane] = if is_seen { scores[lane] } else { f32::NEG_INFINITY };
                peaks[lane] = if scores[lane] > peaks[lane] { scores[lane] } else { peaks[lane] };
            }
        }
        if peaks != self.peaks {
            let mut shrinks = self.peaks;
            shrinks.iter_mut().zip(peaks).for_each(|(shrink, peak)| *shrink = exp(*shrink - peak));
            for lanes in sums.iter_mut().chain([&mut self.totals]) {
                lanes.iter_mut().zip(shrinks).for_each(|(number, shrink)| *number *= shrink);
            }
            self.peaks = peaks;
        }
        for scores in scores {
            for lane in 0..PROMPT_QUERIES {
                let weight = exp(scores[lane] - peaks[lane]);
                // The exponential never quite reaches zero.
                scores[lane] = if scores[lane] == f32::NEG_INFINITY { 0.0 } else { weight };
                self.totals[lane] += scores[lane];
            }
        }
    }
}
