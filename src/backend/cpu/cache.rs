//! Writes keys and values to a cache.

use std::iter::repeat;

use half::f16;

use super::CpuProgram;
use crate::{
    Result,
    backend::{Batch, Buffer, CacheRows, CacheType, Span},
    graph::Heads,
    host::WriteGuard,
};

/// The earliest position that a query at `position` attends to.
pub(super) fn first_seen(heads: Heads, position: usize) -> usize {
    heads.window.map_or(0, |window| (position + 1).saturating_sub(window))
}

/// A layer's cache, once a step's keys and values are in it.
pub(super) struct Filled<'a> {
    pub keys: WriteGuard,
    pub values: WriteGuard,
    pub cache_type: CacheType,
    pub row_bytes: usize,
    /// For each row of the step, its position and where its sequence is cached.
    pub tokens: Vec<(usize, CacheRows<'a>)>,
}

/// Appends `k` and `v` to the numbered cache.
pub(super) fn store<'a>(
    program: &CpuProgram,
    number: usize,
    heads: Heads,
    batch: &'a Batch,
    [k, v]: [&[f32]; 2],
) -> Result<Filled<'a>> {
    let cache_type = program.bindings.cache_type;
    let width = heads.cache_width();
    let row_bytes = cache_type.row_bytes(width);
    let cache = match &program.pools {
        Some(pools) => &pools.caches[&number].shards[0],
        None => &program.bindings.caches[&number],
    };
    let rows_of = |span: &'a Span| match &program.pools {
        Some(pools) => CacheRows::of_span(span, pools.page_rows, pools.caches[&number].ring_rows),
        None => CacheRows::Ring { first: 0, rows: cache.rows(row_bytes) },
    };
    let tokens = batch.spans.iter().flat_map(|span| (span.position..span.end()).zip(repeat(rows_of(span))));
    let tokens = Vec::from_iter(tokens);
    let append = |buffer: &Buffer, fresh: &[f32]| -> Result<WriteGuard> {
        let mut bytes = buffer.host()?.write()?;
        for (&(position, rows), numbers) in tokens.iter().zip(fresh.chunks(width)) {
            encode_cache_row(cache_type, numbers, &mut bytes[rows.row(position) * row_bytes..][..row_bytes]);
        }
        Ok(bytes)
    };
    Ok(Filled { keys: append(&cache.keys, k)?, values: append(&cache.values, v)?, cache_type, row_bytes, tokens })
}

pub(crate) fn encode_cache_row(cache_type: CacheType, row: &[f32], stored: &mut [u8]) {
    match cache_type {
        CacheType::F16 => {
            for (bytes, &number) in stored.as_chunks_mut().0.iter_mut().zip(row) {
                *bytes = f16::from_f32(number).to_le_bytes();
            }
        }
        CacheType::Q8_0 => {
            let (quants, scales) = stored.split_at_mut(row.len());
            for ((block, quants), scale) in row.chunks(32).zip(quants.chunks_mut(32)).zip(scales.as_chunks_mut().0) {
                let peak = block.iter().fold(1e-30, |peak: f32, number| peak.max(number.abs()));
                // `max` drops NaN, which must reach the logits to be reported.
                *scale = if block.iter().any(|it| it.is_nan()) { f32::NAN } else { peak / 127.0 }.to_le_bytes();
                for (quant, number) in quants.iter_mut().zip(block) {
                    *quant = (number * (127.0 / peak)).round_ties_even() as i8 as u8;
                }
            }
        }
        CacheType::Q4_0 => {
            let (quants, scales) = stored.split_at_mut(row.len() / 2);
            for ((block, quants), scale) in row.chunks(32).zip(quants.chunks_mut(16)).zip(scales.as_chunks_mut().0) {
                *scale = encode_nibbles(block, quants).to_le_bytes();
            }
        }
    }
}

/// Returns the scale. Of every eight numbers, four bytes have the first four in their low halves and the
/// others in their high halves, so that two masks make signed bytes of them.
fn encode_nibbles(block: &[f32], quants: &mut [u8]) -> f32 {
    let lowest = block.iter().fold(-1e-30, |lowest: f32, &number| lowest.min(number));
    let highest = block.iter().fold(0.0, |highest: f32, &number| highest.max(number));
    // The number furthest from zero becomes -8, so that all sixteen values are of use.
    let peak = if highest > -lowest { highest } else { lowest };
    let nibble = |number: f32| (number * (-8.0 / peak)).round_ties_even().min(7.0) as i8 as u8 & 15;
    for (eight, bytes) in block.chunks(8).zip(quants.chunks_mut(4)) {
        for (i, byte) in bytes.iter_mut().enumerate() {
            *byte = nibble(eight[i]) | nibble(eight[i + 4]) << 4;
        }
    }
    if block.iter().any(|it| it.is_nan()) { f32::NAN } else { peak / -8.0 }
}
