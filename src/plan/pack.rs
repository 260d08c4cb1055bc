//! Cuts weights into shards, and packs ranges of bytes into buffers.

use std::ops::Range;

use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Buffer, cut_rows},
    graph::Weight,
};

/// What a weight takes once it is cut and packed.
pub(crate) fn padded_bytes(weight: Weight, grain: usize, limit: usize) -> usize {
    let shards = cut_rows(weight, 0..weight.rows, grain, limit);
    shards.map(|rows| (rows.len() * weight.row_bytes()).next_multiple_of(BUFFER_ALIGNMENT)).sum()
}

/// Items laid one after another, aligned, in as few buffers as a limit allows.
#[derive(Default)]
pub(crate) struct Packing {
    pub buffer_sizes: Vec<usize>,
    /// For each item, its buffer and its bytes there.
    pub items: Vec<(usize, Range<usize>)>,
}

impl Packing {
    pub fn new(sizes: impl IntoIterator<Item = usize>, limit: usize) -> Self {
        let mut it = Self::default();
        for size in sizes {
            let padded = size.next_multiple_of(BUFFER_ALIGNMENT);
            if it.buffer_sizes.last().is_none_or(|&used| used > 0 && used + padded > limit) {
                it.buffer_sizes.push(0);
            }
            let buffer = it.buffer_sizes.len() - 1;
            it.items.push((buffer, it.buffer_sizes[buffer]..it.buffer_sizes[buffer] + size));
            it.buffer_sizes[buffer] += padded;
        }
        it
    }

    /// Allocates the buffers, and returns each item's slice.
    pub fn allocate(&self, allocate: impl Fn(usize) -> Result<Buffer>) -> Result<Vec<Buffer>> {
        let buffers = self.buffer_sizes.iter().map(|&size| allocate(size)).collect::<Result<Vec<_>>>()?;
        self.items.iter().map(|(buffer, bytes)| buffers[*buffer].slice(bytes.start, bytes.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, graph::Builder};

    #[test]
    fn shards_end_on_whole_grains() {
        let weight = Builder::new().weight(DType::F32, 100, 4);
        assert_eq!(Vec::from_iter(cut_rows(weight, 0..100, 8, 45 * 16)), [0..40, 40..80, 80..100]);
        assert_eq!(Vec::from_iter(cut_rows(weight, 0..100, 1, usize::MAX)), vec![0..100; 1]);
    }

    #[test]
    fn items_are_aligned_and_never_straddle_buffers() {
        let packing = Packing::new([34, 600, 1, 1024], 1024);
        assert_eq!(packing.items, [(0, 0..34), (0, 256..856), (1, 0..1), (2, 0..1024)]);
        assert_eq!(packing.buffer_sizes, [1024, 256, 1024]);
    }
}
