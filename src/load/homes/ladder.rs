//! The rungs on which a device imports the weights that stay in host memory.

use std::collections::{BTreeMap, BTreeSet};

use super::{Finder, in_source, whole};
use crate::{
    Error, HostRegion, Result,
    backend::{Buffer, region_alignment},
    graph::Weight,
    load::{
        pinning::Trial,
        route::brief,
        windows::{self, Imported},
    },
    plan::{Packing, Rung},
};

impl Finder<'_, '_> {
    /// Takes the outcome of importing `weights`, which it clears unless they must try the `next` rung.
    /// Returns whether any of the import is in use.
    fn accept(&mut self, device: usize, weights: &mut Vec<Weight>, outcome: Result<Trial>, next: Rung) -> Result<bool> {
        let imported = match outcome {
            Ok(Trial::Kept(imported)) => imported,
            // The caller's bytes stay in RAM whatever becomes of them here, and would then be there twice.
            Ok(Trial::Costly(reason)) if self.routes.is_all_in_memory() => {
                self.pinning.fall_short(reason);
                return self.leave_unpinned(device, &std::mem::take(weights)).map(|()| false);
            }
            // Host memory that the driver allocated has no such cost.
            Ok(Trial::Costly(reason)) => {
                self.routes.demote(device, Rung::Staged, reason);
                return Ok(false);
            }
            Err(error @ Error::DeviceLost { .. }) => return Err(error),
            Err(error) => {
                self.routes.demote(device, next, brief(&error));
                return Ok(false);
            }
        };
        weights.clear();
        imported.refusal.into_iter().for_each(|error| self.pinning.fall_short(error));
        for (weight, shard) in imported.shards {
            self.weights[device].entry(weight.id).or_default().push(shard);
        }
        let backend = self.placements[device].backend();
        let anywhere =
            |bytes| backend.allocate_host(bytes).or_else(|_| HostRegion::allocate(bytes, 1).map(Buffer::unpinned));
        self.allocate(device, imported.left_over, anywhere).map(|()| true)
    }

    pub(super) fn import_in_place(&mut self, device: usize, weights: &mut Vec<Weight>) -> Result<()> {
        let placed = &self.placements[device];
        let alignment = placed.backend().capabilities().import_alignment.unwrap_or(1);
        let chunk = placed.backend().capabilities().max_buffer / alignment * alignment;
        let outcome = self.pinning.unless_costly(placed, || {
            let combed = weights.iter().filter(|&&weight| in_source(placed, weight).is_none());
            let mut all = Imported { left_over: whole(placed, combed), ..Imported::default() };
            for (part, reader) in self.routes.readers.iter().enumerate() {
                let Some(view) = &reader.view else { continue };
                let spans = weights.iter().filter_map(|&weight| in_source(placed, weight)).flatten();
                let spans = Vec::from_iter(spans.filter(|it| it.0 == part).map(|it| it.1));
                let imported = windows::import(placed.backend(), view, &spans, alignment, chunk)?;
                all.shards.extend(imported.shards);
                all.left_over.extend(imported.left_over);
                all.refusal = all.refusal.or(imported.refusal);
            }
            Ok(all)
        });
        self.accept(device, weights, outcome, Rung::Shared).map(drop)
    }

    /// Lays what the devices on this rung are `waiting` to pin out in one region, each weight once, with
    /// no row across two chunks.
    pub(super) fn share_one_region(&mut self, waiting: &mut [Vec<Weight>]) -> Result<()> {
        let placements = self.placements;
        let sharing = |&device: &usize| self.routes.rung(device) == Rung::Shared && !waiting[device].is_empty();
        let devices = Vec::from_iter((0..placements.len()).filter(sharing));
        let backends = || devices.iter().map(|&device| placements[device].backend());
        let Some(smallest) = backends().map(|it| it.capabilities().max_buffer).min() else { return Ok(()) };
        let alignment = region_alignment(backends());
        let chunk = smallest / alignment * alignment;
        let mut seen = BTreeSet::new();
        let spans = devices.iter().flat_map(|&device| whole(&placements[device], &waiting[device]));
        let spans = Vec::from_iter(spans.filter(|span| seen.insert(span.weight)));
        let mut spans = Vec::from_iter(spans.iter().flat_map(|span| span.cut(chunk)));
        let packing = Packing::new(spans.iter().map(|span| span.bytes().len()), chunk);
        for (span, (index, bytes)) in spans.iter_mut().zip(packing.items) {
            span.offset = index * chunk + bytes.start;
        }
        let region = HostRegion::allocate(spans.last().map_or(0, |span| span.bytes().end), alignment)?;

        // Pages that no device imports are never written, and so take no RAM.
        let mut trials = Vec::new();
        for &device in &devices {
            let ours = Vec::from_iter(spans.iter().filter(|span| waiting[device].contains(&span.weight)).cloned());
            let import = || windows::import(placements[device].backend(), &region, &ours, alignment, chunk);
            let outcome = self.pinning.unless_costly(&placements[device], import);
            if let Ok(Trial::Costly(_)) = outcome {
                self.accept(device, &mut waiting[device], outcome, Rung::Staged)?;
                // The trial may have brought this device's pages into RAM, so the others get a region without them.
                drop((trials, region));
                return self.share_one_region(waiting);
            }
            trials.push((device, ours, outcome));
        }
        let mut readers = BTreeMap::new();
        for (device, ours, outcome) in trials {
            if self.accept(device, &mut waiting[device], outcome, Rung::Staged)? {
                readers.extend(ours.iter().map(|span| (span.weight, device)));
            }
        }
        for span in &spans {
            if let Some(&device) = readers.get(&span.weight) {
                self.deliver(device, span, &Buffer::unpinned(region.slice(span.offset, span.bytes().len())?))?;
            }
        }
        Ok(())
    }
}
