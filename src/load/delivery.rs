//! Ranges of the source, and where their bytes must go.

use std::{collections::BTreeMap, ops::Range};

use crate::{HostRegion, Result, backend::Buffer};

#[derive(Clone)]
pub(super) enum Target {
    /// Reached by a copy on the device.
    Device(Buffer),
    Host(HostRegion),
}

/// Takes the first `width` of every `stride` bytes of the source, from `start` on.
#[derive(Clone, Copy)]
pub(super) struct Comb {
    pub start: usize,
    pub width: usize,
    pub stride: usize,
}

impl Comb {
    /// How many bytes it takes before `offset`.
    fn taken(&self, offset: usize) -> usize {
        let passed = offset - self.start;
        passed / self.stride * self.width + self.width.min(passed % self.stride)
    }

    /// Packs what it takes of `source`, which lies at `offset`.
    pub fn gather(&self, source: &[u8], offset: usize, packed: &mut [u8]) {
        let before = self.taken(offset);
        let end = offset + source.len();
        for row in (offset - (offset - self.start) % self.stride..end).step_by(self.stride) {
            let from = row.max(offset);
            let to = end.min(row + self.width);
            if from < to {
                packed[self.taken(from) - before..][..to - from].copy_from_slice(&source[from - offset..to - offset]);
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Delivery {
    pub(super) part: usize,
    pub(super) bytes: Range<usize>,
    /// Set if it is some columns of a tensor.
    pub(super) comb: Option<Comb>,
    /// The device that needs them.
    pub(super) device: usize,
    pub(super) target: Target,
}

impl Delivery {
    /// As much of it as lies in `bytes`.
    pub(super) fn within(&self, bytes: Range<usize>) -> Result<Option<Self>> {
        let bytes = self.bytes.start.max(bytes.start)..self.bytes.end.min(bytes.end);
        if bytes.is_empty() {
            return Ok(None);
        }
        let taken = |offset| self.comb.map_or(offset, |comb| comb.taken(offset));
        let offset = taken(bytes.start) - taken(self.bytes.start);
        let len = taken(bytes.end) - taken(bytes.start);
        let target = match &self.target {
            Target::Device(buffer) => Target::Device(buffer.slice(offset, len)?),
            Target::Host(region) => Target::Host(region.slice(offset, len)?),
        };
        Ok((len > 0).then_some(Self { bytes, target, ..*self }))
    }
}

/// The deliveries from one range of one part. The range is read once, however many need it.
pub(super) struct Batch {
    pub part: usize,
    pub bytes: Range<usize>,
    pub deliveries: Vec<Delivery>,
}

/// Cuts deliveries on a grid of `size`, which starts `origin(part)` bytes before each part.
/// The batches are in the order of the source.
pub(super) fn batches(deliveries: &[Delivery], size: usize, origin: impl Fn(usize) -> usize) -> Result<Vec<Batch>> {
    let mut cells: BTreeMap<(usize, usize), Batch> = BTreeMap::new();
    for delivery in deliveries {
        let part = delivery.part;
        let shift = origin(delivery.part) % size;
        for cell in (shift + delivery.bytes.start) / size..(shift + delivery.bytes.end).div_ceil(size) {
            let Some(piece) = delivery.within((cell * size).saturating_sub(shift)..(cell + 1) * size - shift)? else {
                continue;
            };
            let batch =
                cells.entry((part, cell)).or_insert(Batch { part, bytes: piece.bytes.clone(), deliveries: Vec::new() });
            batch.bytes = batch.bytes.start.min(piece.bytes.start)..batch.bytes.end.max(piece.bytes.end);
            batch.deliveries.push(piece);
        }
    }
    Ok(cells.into_values().collect())
}
