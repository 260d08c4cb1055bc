//! Causal attention over a cache, with a plain softmax.

use half::{f16, slice::HalfFloatSliceExt};

use super::ops::{best_blocks, dot};
use crate::{
    backend::{
        CacheType, Span,
        cpu::cache::{Filled, Seen, score_scale},
    },
    graph::{Attend, SelectBlocks},
    threads,
};

/// The inputs of an [`Attend`] beside its cache.
pub(in crate::backend::cpu) struct Queries<'a> {
    pub q: &'a [f32],
    pub sinks: Option<&'a [f32]>,
    pub blocks: Option<&'a [f32]>,
}

impl<'a> Queries<'a> {
    pub fn seen(&self, attend: &Attend, cache: &Filled<'_>, token: usize) -> Seen<'a> {
        let row = |blocks: &'a [f32]| blocks.chunks(blocks.len() / cache.tokens.len()).nth(token);
        Seen::new(attend, cache.tokens[token].0, self.blocks.and_then(row))
    }
}

pub(super) fn attend(attend: &Attend, queries: &Queries<'_>, spans: &[Span], cache: &Filled<'_>) -> Vec<f32> {
    let heads = attend.heads;
    let width = heads.cache_width();
    let value_size = attend.value_size();
    let mut out = vec![0.0; cache.tokens.len() * heads.queries * value_size];
    let mut first = 0;
    for span in spans {
        let start = Seen::new(attend, span.position, None).position(0);
        let [keys, values] =
            [&cache.keys, cache.values()].map(|bytes| decoded(cache, bytes, first, start..span.end(), width));
        let rows = out.chunks_mut(value_size).enumerate().skip(first * heads.queries).take(span.rows * heads.queries);
        threads::share_out(rows, |(index, out)| {
            let token = index / heads.queries;
            let head = index % heads.queries;
            let query = &queries.q[index * heads.size..][..heads.size];
            let seen = queries.seen(attend, cache, token);
            let column = head / (heads.queries / heads.keys) * heads.size;
            let starts = Vec::from_iter((0..seen.count()).map(|it| (seen.position(it) - start) * width + column));

            let scale = score_scale(attend, cache.tokens[token].0);
            let capped = |score: f32| attend.form.soft_cap.map_or(score, |cap| cap * (score / cap).tanh());
            let scores = starts.iter().map(|&at| capped(dot(query, &keys[at..][..heads.size]) * scale));
            let scores = Vec::from_iter(scores.chain(queries.sinks.map(|sinks| sinks[head])));
            let peak = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();
            for (score, &at) in scores.iter().zip(&starts) {
                let weight = (score - peak).exp() / total;
                out.iter_mut().zip(&values[at..]).for_each(|(out, value)| *out += weight * value);
            }
        });
        first += span.rows;
    }
    out
}

pub(super) fn select_blocks(select: &SelectBlocks, q: &[f32], cache: &Filled<'_>) -> Vec<f32> {
    let &SelectBlocks { heads, block_rows, count, .. } = select;
    let mut out = vec![0.0; cache.tokens.len() * count];
    for (token, (out, queries)) in out.chunks_mut(count).zip(q.chunks(heads.queries * heads.size)).enumerate() {
        let ends = (block_rows - 1..=cache.tokens[token].0).step_by(block_rows);
        let keys = decoded(cache, &cache.keys, token, ends, heads.size);
        let score = |key: &[f32]| queries.chunks(heads.size).map(|query| dot(query, key).max(0.0)).sum();
        best_blocks(&Vec::from_iter(keys.chunks(heads.size).map(score)), out);
    }
    out
}

/// The rows at these `positions` of the sequence that `token` is in.
fn decoded(
    cache: &Filled<'_>,
    bytes: &[u8],
    token: usize,
    positions: impl Iterator<Item = usize>,
    width: usize,
) -> Vec<f32> {
    let rows = Vec::from_iter(positions.map(|position| cache.tokens[token].1.row(position)));
    let mut all = vec![0.0; rows.len() * width];
    for (row, numbers) in rows.iter().zip(all.chunks_mut(width)) {
        decode(cache.cache_type, &bytes[row * cache.row_bytes..][..cache.row_bytes], numbers);
    }
    all
}

fn decode(cache_type: CacheType, stored: &[u8], row: &mut [f32]) {
    match cache_type {
        CacheType::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(stored).convert_to_f32_slice(row),
        CacheType::Q8_0 => {
            let (quants, scales) = stored.split_at(row.len());
            for ((block, quants), scale) in row.chunks_mut(32).zip(quants.chunks(32)).zip(scales.as_chunks().0) {
                for (number, &quant) in block.iter_mut().zip(quants) {
                    *number = f32::from(quant as i8) * f32::from_le_bytes(*scale);
                }
            }
        }
        CacheType::Q4_0 => {
            let (quants, scales) = stored.split_at(row.len() / 2);
            for (column, number) in row.iter_mut().enumerate() {
                let byte = quants[column / 8 * 4 + column % 4] as i8;
                let quant = if column % 8 < 4 { byte << 4 >> 4 } else { byte >> 4 };
                *number = f32::from(quant) * f32::from_le_bytes(scales.as_chunks().0[column / 32]);
            }
        }
    }
}
