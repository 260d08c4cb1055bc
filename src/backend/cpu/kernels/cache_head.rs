//! Reads one head's keys or values where they lie in a cache, in any of its formats.

use std::{array::from_fn, ops::Range};

use super::simd::Simd;
use crate::{
    backend::{CacheRows, CacheType, cpu::cache::Seen},
    quant::{long_at, word_at},
};

/// Attention takes so many positions at a time.
pub(super) const TILE: usize = 32;

/// One head's part of a cache.
pub(crate) struct Head<'a> {
    pub keys: &'a [u8],
    pub values: &'a [u8],
    pub rows: CacheRows<'a>,
    pub row_bytes: usize,
    pub cache_type: CacheType,
    /// Where a row's scales start, if it has any.
    pub scales_at: usize,
    pub columns: Range<usize>,
}

impl Head<'_> {
    /// Where the rows of a tile start. Those past `count` repeat the last.
    #[inline(always)]
    pub(super) fn starts(&self, seen: Seen<'_>, first: usize, count: usize) -> [usize; TILE] {
        let (CacheRows::Ring { first: start, rows }, Seen::Run { .. }) = (self.rows, seen) else {
            return from_fn(|i| self.rows.row(seen.position(first + i.min(count - 1))) * self.row_bytes);
        };
        // One division serves the whole tile.
        let first = seen.position(first) % rows;
        let wrap = |row: usize| if row < rows { row } else { row - rows };
        from_fn(|i| (start + wrap(first + i.min(count - 1))) * self.row_bytes)
    }

    /// Writes the rows of `cache` at these positions, which are at most a tile, one after another as `f32`.
    #[inline(always)]
    pub(super) fn widen<S: Simd>(&self, s: S, cache: &[u8], positions: Range<usize>, out: &mut [f32]) {
        match self.cache_type {
            CacheType::F16 => self.widen_bits::<S, 16>(s, cache, positions, out),
            CacheType::Q8_0 => self.widen_bits::<S, 8>(s, cache, positions, out),
            CacheType::Q4_0 => self.widen_bits::<S, 4>(s, cache, positions, out),
        }
    }

    #[inline(always)]
    fn widen_bits<S: Simd, const BITS: usize>(&self, s: S, cache: &[u8], positions: Range<usize>, out: &mut [f32]) {
        let count = positions.len();
        let starts = self.starts(Seen::Run { first: positions.start, count }, 0, count);
        let size = self.columns.len();
        for (&starts, out) in starts.as_chunks().0[..count.div_ceil(4)].iter().zip(out.chunks_exact_mut(4 * size)) {
            let four = self.four::<BITS>(cache, starts);
            for (row, out) in out.chunks_exact_mut(size).enumerate() {
                for (eight, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                    *out = s.lanes(four.eight(s, row, eight));
                }
            }
        }
    }

    /// Within a row.
    #[inline(always)]
    pub(super) fn bytes<const BITS: usize>(&self) -> Range<usize> {
        self.columns.start * BITS / 8..self.columns.end * BITS / 8
    }

    #[inline(always)]
    pub(super) fn four<'a, const BITS: usize>(&self, cache: &'a [u8], starts: [usize; 4]) -> FourRows<'a, BITS> {
        let bytes = self.bytes::<BITS>();
        let scales_at = self.scales_at + self.columns.start / 8;
        let mut rows = FourRows { numbers: [&[]; 4], scales: [&[]; 4] };
        unrolled!(i in [0, 1, 2, 3] {
            rows.numbers[i] = &cache[starts[i] + bytes.start..][..bytes.len()];
            if BITS < 16 {
                rows.scales[i] = &cache[starts[i] + scales_at..][..self.columns.len() / 8];
            }
        });
        rows
    }
}

/// A head's keys, or values, at four positions.
pub(super) struct FourRows<'a, const BITS: usize> {
    numbers: [&'a [u8]; 4],
    scales: [&'a [u8]; 4],
}

impl<const BITS: usize> FourRows<'_, BITS> {
    #[inline(always)]
    fn eight<S: Simd>(&self, s: S, row: usize, eight: usize) -> S::Floats {
        if BITS == 16 {
            return s.widen_halves(&self.numbers[row].as_chunks::<16>().0[eight]);
        }
        let scale = f32::from_bits(word_at(&self.scales[row].as_chunks::<4>().0[eight / 4], 0));
        if BITS == 4 {
            // A nibble in the high half of a byte is a signed number, sixteen times too large.
            let word = u64::from(word_at(&self.numbers[row].as_chunks::<4>().0[eight], 0));
            return s.mul(s.widen_bytes((word << 4 & 0xf0f0_f0f0) | (word & 0xf0f0_f0f0) << 32), s.splat(scale / 16.0));
        }
        s.mul(s.widen_bytes(long_at(&self.numbers[row].as_chunks::<8>().0[eight], 0)), s.splat(scale))
    }

    #[inline(always)]
    pub fn dots<S: Simd>(&self, s: S, query: &[f32]) -> [f32; 4] {
        let mut sums = [s.splat(0.0); 4];
        for (eight, query) in query.as_chunks::<8>().0.iter().enumerate() {
            unrolled!(row in [0, 1, 2, 3] { sums[row] = s.mul_add(self.eight(s, row, eight), s.floats(query), sums[row]) });
        }
        [s.sum(sums[0]), s.sum(sums[1]), s.sum(sums[2]), s.sum(sums[3])]
    }

    #[inline(always)]
    pub fn add_weighted<S: Simd>(&self, s: S, weights: [f32; 4], out: &mut [f32]) {
        for (eight, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let mut sum = s.floats(out);
            unrolled!(row in [0, 1, 2, 3] { sum = s.mul_add(self.eight(s, row, eight), s.splat(weights[row]), sum) });
            *out = s.lanes(sum);
        }
    }
}
