//! Ranges of the source, and where their bytes must go.

use std::{collections::BTreeMap, ops::Range};

use crate::{HostRegion, Result, backend::Buffer};

#[derive(Clone)]
pub(super) enum Target {
    /// Reached by a copy on the device.
    Device(Buffer),
    Host(HostRegion),
}

#[derive(Clone)]
pub(crate) struct Delivery {
    pub(super) part: usize,
    pub(super) bytes: Range<usize>,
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
        let offset = bytes.start - self.bytes.start;
        let target = match &self.target {
            Target::Device(buffer) => Target::Device(buffer.slice(offset, bytes.len())?),
            Target::Host(region) => Target::Host(region.slice(offset, bytes.len())?),
        };
        Ok(Some(Self { bytes, target, ..*self }))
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
        let (part, shift) = (delivery.part, origin(delivery.part) % size);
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
