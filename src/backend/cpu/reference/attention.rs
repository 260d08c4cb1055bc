//! Causal attention over a cache, with a plain softmax.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};

use super::ops::dot;
use crate::{
    Result,
    backend::{
        Buffer, Cache, CacheType,
        cpu::cache::{first_seen, store},
    },
    graph::Heads,
    threads,
};

pub(super) fn attend(
    [q, k, v]: [&[f32]; 3],
    heads: Heads,
    cache: &Cache,
    cache_type: CacheType,
    position: usize,
) -> Result<Vec<f32>> {
    let width = heads.cache_width();
    let (start, ring) = (first_seen(heads, position), cache.rows(cache_type.row_bytes(width)));
    let keys = append(&cache.keys, cache_type, width, ring, start..position, k)?;
    let values = append(&cache.values, cache_type, width, ring, start..position, v)?;
    let mut out = vec![0.0; q.len()];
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
    Ok(out)
}

/// Stores `fresh` rows after the `earlier` positions, and returns both as the cache has rounded them.
fn append(
    buffer: &Buffer,
    cache_type: CacheType,
    width: usize,
    ring: usize,
    earlier: Range<usize>,
    fresh: &[f32],
) -> Result<Vec<f32>> {
    let row_bytes = cache_type.row_bytes(width);
    let bytes = store(buffer, cache_type, width, ring, earlier.end, fresh)?;
    let mut all = vec![0.0; earlier.len() * width + fresh.len()];
    for (position, row) in (earlier.start..).zip(all.chunks_mut(width)) {
        decode(cache_type, &bytes[position % ring * row_bytes..][..row_bytes], row);
    }
    Ok(all)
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
