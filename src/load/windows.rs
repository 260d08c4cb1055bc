//! Imports the parts of a region that hold weights, in a few large, disjoint windows.

use std::ops::Range;

use crate::{
    Error, HostRegion, Result,
    backend::cut_rows,
    backend::{Backend, Buffer, Shard, import_confirmed},
    graph::Weight,
    units::MIB,
};

/// Weights closer than this share a window. Neighbours share pages, so they must.
const LARGEST_GAP: usize = 16 * MIB;
/// A window that is refused is tried again in halves, down to about this size.
const SMALLEST_RETRY: usize = 4 * MIB;

/// Rows of a weight that start at `offset` in a region.
#[derive(Clone)]
pub(super) struct Span {
    pub weight: Weight,
    pub grain: usize,
    pub rows: Range<usize>,
    pub offset: usize,
}

impl Span {
    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.rows.len() * self.weight.row_bytes()
    }

    pub fn part(&self, rows: Range<usize>) -> Self {
        Self { offset: self.offset + (rows.start - self.rows.start) * self.weight.row_bytes(), rows, ..*self }
    }

    pub fn cut(&self, limit: usize) -> impl Iterator<Item = Self> {
        cut_rows(self.weight, self.rows.clone(), self.grain, limit).map(|rows| self.part(rows))
    }

    /// The whole grains that lie in `window`.
    fn rows_in(&self, window: &Range<usize>) -> Range<usize> {
        let grain_bytes = self.grain * self.weight.row_bytes();
        let row = |grains: usize| self.rows.end.min(self.rows.start + grains * self.grain);
        row(window.start.saturating_sub(self.offset).div_ceil(grain_bytes))
            ..row(window.end.saturating_sub(self.offset) / grain_bytes)
    }
}

#[derive(Default)]
pub(super) struct Imported {
    pub shards: Vec<(Weight, Shard)>,
    /// Rows that straddle two windows, or lie in a part of a page at either end of the region.
    pub left_over: Vec<Span>,
    /// Why some of the shards are not pinned.
    pub refusal: Option<Error>,
}

/// No window crosses a multiple of `chunk` bytes from the region's first aligned address. Once the
/// device refuses, the remaining rows stay in the region unpinned. It is an error if it takes none.
pub(super) fn import(
    backend: &dyn Backend,
    region: &HostRegion,
    spans: &[Span],
    alignment: usize,
    chunk: usize,
) -> Result<Imported> {
    let mut untried = windows(spans, region.aligned_interior(alignment), alignment, chunk);
    untried.reverse();
    let mut accepted = Vec::new();
    let mut imported = Imported::default();
    while let Some(window) = untried.pop() {
        match import_confirmed(backend, &region.slice(window.start, window.len())?) {
            Ok(buffer) => accepted.push((window, buffer)),
            Err(Error::ImportRefused { .. }) if window.len() >= 2 * SMALLEST_RETRY => {
                let middle = window.start + window.len() / 2 / alignment * alignment;
                untried.extend([middle..window.end, window.start..middle]);
            }
            Err(error) if accepted.is_empty() => return Err(error),
            Err(error) => {
                let rest = window.start..region.len();
                accepted.push((rest.clone(), Buffer::unpinned(region.slice(rest.start, rest.len())?)));
                imported.refusal = Some(error);
                break;
            }
        }
    }
    for span in spans {
        let mut next = span.rows.start;
        for (window, buffer) in &accepted {
            let rows = span.rows_in(window);
            if rows.is_empty() {
                continue;
            }
            imported.left_over.push(span.part(next..rows.start));
            next = rows.end;
            for shard in span.part(rows).cut(backend.capabilities().max_shard()) {
                let bytes = buffer.slice(shard.offset - window.start, shard.bytes().len())?;
                imported.shards.push((span.weight, Shard::new(shard.rows, bytes)));
            }
        }
        imported.left_over.push(span.part(next..span.rows.end));
    }
    imported.left_over.retain(|span| !span.rows.is_empty());
    Ok(imported)
}

fn windows(spans: &[Span], interior: Range<usize>, alignment: usize, chunk: usize) -> Vec<Range<usize>> {
    let chunk_of = |offset: usize| (offset - interior.start) / chunk;
    let mut ranges: Vec<_> = spans.iter().map(|span| widen(&span.bytes(), &interior, alignment)).collect();
    ranges.sort_by_key(|range| range.start);
    let mut windows: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        let mut start = range.start.max(windows.last().map_or(0, |last| last.end));
        while start < range.end {
            let end = range.end.min(interior.start.saturating_add((chunk_of(start) + 1) * chunk));
            match windows.last_mut() {
                Some(last) if chunk_of(last.start) == chunk_of(start) && start - last.end <= LARGEST_GAP => {
                    last.end = end
                }
                _ => windows.push(start..end),
            }
            start = end;
        }
    }
    windows
}

/// The aligned range around `bytes`, as far as it lies in `interior`.
pub(super) fn widen(bytes: &Range<usize>, interior: &Range<usize>, alignment: usize) -> Range<usize> {
    let inside = |offset: usize| offset.clamp(interior.start, interior.end) - interior.start;
    interior.start + inside(bytes.start) / alignment * alignment
        ..interior.start + inside(bytes.end).next_multiple_of(alignment)
}
