//! Causal attention over a cache, with a plain softmax.

use half::{f16, slice::HalfFloatSliceExt};

use super::ops::dot;
use crate::{
    backend::{
        CacheType, Span,
        cpu::cache::{Filled, first_seen},
    },
    graph::Heads,
    threads,
};

pub(super) fn attend(q: &[f32], heads: Heads, spans: &[Span], cache: &Filled<'_>) -> Vec<f32> {
    let mut out = vec![0.0; q.len()];
    let row_width = heads.queries * heads.size;
    let mut first = 0;
    for span in spans {
        let (position, rows) = cache.tokens[first];
        let numbers = first * row_width..(first + span.rows) * row_width;
        first += span.rows;
        let seen = Vec::from_iter((first_seen(heads, position)..span.end()).map(|it| rows.row(it)));
        let [keys, values] = [&cache.keys, &cache.values].map(|bytes| {
            let mut all = vec![0.0; seen.len() * heads.cache_width()];
            for (row, numbers) in seen.iter().zip(all.chunks_mut(heads.cache_width())) {
                decode(cache.cache_type, &bytes[row * cache.row_bytes..][..cache.row_bytes], numbers);
            }
            all
        });
        attend_in_order(&q[numbers.clone()], &keys, &values, heads, position, &mut out[numbers]);
    }
    out
}

/// The queries are those from `position` on. The keys and values start at the first that any of them sees.
fn attend_in_order(q: &[f32], keys: &[f32], values: &[f32], heads: Heads, position: usize, out: &mut [f32]) {
    let width = heads.cache_width();
    let start = first_seen(heads, position);
    threads::share_out(out.chunks_mut(heads.size).zip(q.chunks(heads.size)).enumerate(), |(index, (out, query))| {
        let (token, head) = (index / heads.queries, index % heads.queries);
        let column = head / (heads.queries / heads.keys) * heads.size;
        let skipped = first_seen(heads, position + token) - start;
        let visible = keys.chunks(width).take(position + token + 1 - start).skip(skipped);
        let scores: Vec<f32> = visible.map(|key| dot(query, &key[column..][..heads.size]) * heads.scale).collect();
        let peak = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();
        for (score, value) in scores.iter().zip(values.chunks(width).skip(skipped)) {
            let weight = (score - peak).exp() / total;
            for (out, value) in out.iter_mut().zip(&value[column..]) {
                *out += weight * value;
            }
        }
    });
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
