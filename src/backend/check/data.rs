//! Makes up the numbers of a case, the same for every backend.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Case;
use crate::{
    backend::{Batch, CacheRows, Span, cpu},
    graph::{Heads, Op, Recurrence, RecurrentHeads},
};

/// As a number of any format this is NaN, so reading what nothing wrote shows.
pub(super) const POISON: u8 = 0xff;
pub(super) const PAGE_ROWS: usize = 16;

pub(crate) struct Data {
    pub weights: BTreeMap<usize, Vec<u8>>,
    pub input: Vec<f32>,
    pub batch: Batch,
    /// Keys and values of the earlier positions.
    pub(super) caches: BTreeMap<usize, [Vec<u8>; 2]>,
    /// For every slot.
    pub(super) states: BTreeMap<usize, Vec<u8>>,
}

impl Data {
    pub fn new(case: &Case) -> Self {
        let mut random = Rng::with_seed(1);
        let mut weights = BTreeMap::new();
        let mut vocabulary = u32::MAX;
        for (value, node) in case.graph.values().zip(case.graph.nodes()) {
            for weight in node.op.weights() {
                // Products keep the size of their inputs, as in a trained model.
                let multiplies = case.graph.factors(value).contains(&weight);
                let size = if multiplies { 3.0 / (weight.columns as f32).sqrt() } else { 2.0 };
                let size = case.subnormal_scales.then(|| weight.dtype.subnormal_size()).flatten().unwrap_or(size);
                weights.insert(weight.id, weight.dtype.random_weights(weight.rows * weight.columns, size, &mut random));
            }
            if let Op::Recur(Recurrence { shape, parameters, .. }) = node.op {
                weights.insert(parameters.id, recurrence_parameters(shape, &mut random));
            }
            if let Op::Embed { vocabulary: size, .. } = node.op {
                vocabulary = vocabulary.min(size as u32);
            }
        }
        let tokens = (0..case.tokens).map(|_| random.u32(..vocabulary)).collect();
        // A thousand levels, so that top-k meets ties.
        let mut numbers =
            |count, size: f32| Vec::from_iter((0..count).map(|_| random.i32(-500..500) as f32 / 500.0 * size));
        let input = numbers(case.tokens * case.graph.input_widths().sum::<usize>(), case.magnitude);
        let batch = Batch { tokens, spans: spans(case) };

        let caches = case.graph.caches().map(|(number, heads)| {
            let width = heads.cache_width();
            let row_bytes = case.cache_type.row_bytes(width);
            let mut history = || {
                let mut bytes = vec![POISON; case.cache_rows(heads) * row_bytes];
                for span in &batch.spans {
                    let rows = CacheRows::of_span(span, PAGE_ROWS, case.ring_rows(heads));
                    for row in (0..span.position).map(|position| rows.row(position)) {
                        let stored = &mut bytes[row * row_bytes..][..row_bytes];
                        cpu::encode_cache_row(case.cache_type, &numbers(width, 2.0), stored);
                    }
                }
                bytes
            };
            (number, [history(), history()])
        });
        let caches = caches.collect();
        let states = case.graph.recurrent_states().map(|(number, each)| {
            let mut bytes = vec![POISON; batch.spans.len() * each];
            for span in batch.spans.iter().filter(|span| span.position > 0) {
                bytes[span.slot * each..][..each].copy_from_slice(bytemuck::cast_slice(&numbers(each / 4, 1.0)));
            }
            (number, bytes)
        });
        Self { weights, input, caches, states: states.collect(), batch }
    }
}

/// With rates below zero, as in any model, so that states fade and do not grow.
fn recurrence_parameters(shape: RecurrentHeads, random: &mut Rng) -> Vec<u8> {
    let each = shape.parameters_a_head();
    let mut numbers = Vec::from_iter((0..shape.heads * each).map(|_| 2.0 * random.f32() - 1.0));
    numbers.chunks_mut(each).for_each(|head| head[each - 3] = -head[each - 3].powi(2));
    bytemuck::cast_slice(&numbers).to_vec()
}

/// Pages and slots are handed out in no simple order.
fn spans(case: &Case) -> Vec<Span> {
    if case.spans.is_empty() {
        return vec![Span { position: case.position, rows: case.tokens, ..Span::default() }];
    }
    let mut free = Vec::from_iter(0..case.pages() as u32);
    Rng::with_seed(2).shuffle(&mut free);
    let spans = case.spans.iter().zip((0..case.spans.len()).rev()).map(|(&(position, rows), slot)| {
        let pages = free.split_off(free.len() - (position + rows).div_ceil(PAGE_ROWS));
        Span { position, rows, pages, slot }
    });
    spans.collect()
}

/// Each size leaves room beyond the step, which stays poisoned.
impl Case {
    pub(super) fn context(&self) -> usize {
        self.spans.iter().map(|(position, rows)| position + rows).max().unwrap_or(self.position + self.tokens) + 5
    }

    pub(super) fn pages(&self) -> usize {
        2 + self.spans.iter().map(|(position, rows)| (position + rows).div_ceil(PAGE_ROWS)).sum::<usize>()
    }

    /// The rows of one sequence, unless its cache is in pages.
    pub(super) fn ring_rows(&self, heads: Heads) -> Option<usize> {
        (self.spans.is_empty() || heads.window.is_some()).then(|| heads.cache_rows(self.context(), self.tokens))
    }

    pub(super) fn cache_rows(&self, heads: Heads) -> usize {
        self.ring_rows(heads).map_or(self.pages() * PAGE_ROWS, |rows| rows * self.spans.len().max(1))
    }
}
