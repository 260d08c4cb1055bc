//! Writes keys and values to a cache, and says which of them a query sees.

use std::iter::repeat;

use half::f16;

use super::CpuProgram;
use crate::{
    Result,
    backend::{Batch, Buffer, CacheRows, CacheType, Span},
    graph::{Attend, Op, Value},
    host::WriteGuard,
};

/// A layer's cache, once a step's keys and values are in it.
pub(super) struct Filled<'a> {
    pub keys: WriteGuard,
    /// `None` if they lie inside the keys.
    values: Option<WriteGuard>,
    pub cache_type: CacheType,
    pub row_bytes: usize,
    /// For each row of the step, its position and where its sequence is cached.
    pub tokens: Vec<(usize, CacheRows<'a>)>,
}

impl Filled<'_> {
    pub fn values(&self) -> &[u8] {
        self.values.as_ref().unwrap_or(&self.keys)
    }
}

/// The positions that one query attends to.
#[derive(Clone, Copy)]
pub(super) enum Seen<'a> {
    Run {
        first: usize,
        count: usize,
    },
    /// These whole blocks, and then `tail` positions from `tail_start`.
    Blocks {
        blocks: &'a [f32],
        block_rows: usize,
        tail_start: usize,
        tail: usize,
    },
}

impl<'a> Seen<'a> {
    /// `blocks` is the query's row of them, if it has any.
    pub fn new(attend: &Attend, position: usize, blocks: Option<&'a [f32]>) -> Self {
        let Some(blocks) = blocks else {
            let first = attend.heads.window.map_or(0, |window| (position + 1).saturating_sub(window));
            return Self::Run { first, count: position + 1 - first };
        };
        let block_rows = attend.form.block_rows;
        let finished = (position + 1) / block_rows;
        let blocks = &blocks[..blocks.len().min(finished)];
        Self::Blocks { blocks, block_rows, tail_start: finished * block_rows, tail: (position + 1) % block_rows }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Run { count, .. } => count,
            Self::Blocks { blocks, block_rows, tail, .. } => blocks.len() * block_rows + tail,
        }
    }

    #[inline(always)]
    pub fn position(self, index: usize) -> usize {
        match self {
            Self::Run { first, .. } => first + index,
            Self::Blocks { blocks, block_rows, tail_start, .. } => match blocks.get(index / block_rows) {
                Some(&block) => block as usize * block_rows + index % block_rows,
                None => tail_start + index % block_rows,
            },
        }
    }
}

/// What the scores of a query at `position` are multiplied by.
pub(super) fn score_scale(attend: &Attend, position: usize) -> f32 {
    let warmth = attend.form.temperature.map_or(0.0, |(beta, period)| beta * ((position / period) as f32).ln_1p());
    attend.heads.scale * (1.0 + warmth)
}

/// Appends the step's keys and values, if it has any, to the cache of `op`.
pub(super) fn store<'a>(program: &CpuProgram, op: &Op, batch: &'a Batch, values: &[Vec<f32>]) -> Result<Filled<'a>> {
    let (number, heads, k, v, has_values) = match (op, op.as_attention()) {
        (_, Some(it)) => (it.cache, it.heads, it.k, it.v, it.form.latent.is_none()),
        (Op::SelectBlocks(it), _) => (it.cache, it.heads, Some(it.k), None, false),
        _ => unreachable!("{op:?} has no cache"),
    };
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
    let append = |buffer: &Buffer, fresh: Option<Value>| -> Result<WriteGuard> {
        let mut bytes = buffer.host()?.write()?;
        let fresh = fresh.map_or(&[][..], |fresh| &values[fresh.index()]);
        for (&(position, rows), numbers) in tokens.iter().zip(fresh.chunks(width)) {
            encode_cache_row(cache_type, numbers, &mut bytes[rows.row(position) * row_bytes..][..row_bytes]);
        }
        Ok(bytes)
    };
    let keys = append(&cache.keys, k)?;
    let values = has_values.then(|| append(&cache.values, v)).transpose()?;
    Ok(Filled { keys, values, cache_type, row_bytes, tokens })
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
