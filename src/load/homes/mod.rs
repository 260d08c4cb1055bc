//! Finds memory for every weight, and lists the bytes that must be moved there.

mod ladder;

use std::collections::BTreeMap;

use super::{
    delivery::{Comb, Delivery, Target},
    derive::Derivation,
    pinning::Pinning,
    route::Routes,
    windows::Span,
};
use crate::{
    Error, HostRegion, PinMode, Result,
    backend::{Buffer, Shard},
    graph::Weight,
    plan::{DevicePlacement, Packing, Placement, Rung},
    units::Size,
};

/// One device's shards, by weight id.
pub(crate) type Weights = BTreeMap<usize, Vec<Shard>>;

pub(crate) struct Homes {
    /// For each device.
    pub weights: Vec<Weights>,
    pub cargo: Cargo,
    /// What to tell the user about weights that could not be pinned.
    pub warning: Option<String>,
}

/// All that must be moved or made before the weights can be used.
#[derive(Default)]
pub(crate) struct Cargo {
    pub(super) deliveries: Vec<Delivery>,
    pub(super) derivations: Vec<Derivation>,
}

impl Homes {
    /// A device that refuses an import moves down the ladder in `routes`.
    pub fn find(placement: &Placement, routes: &mut Routes<'_>, pin: PinMode) -> Result<Self> {
        let _span = tracing::info_span!("allocate").entered();
        let placements = &placement.devices[..];
        let pinning = Pinning::new(pin, placement);
        let weights = vec![Weights::new(); placements.len()];
        let mut finder =
            Finder { placements, routes, pinning, weights, cargo: Cargo::default(), unpinned: Weights::new() };
        // What each device is to pin, and has not yet.
        let mut waiting = Vec::new();
        for (device, placed) in placements.iter().enumerate() {
            finder.allocate(device, whole(placed, &placed.on_device), |bytes| placed.backend().allocate(bytes))?;
            let (pinned, others) = finder.pinning.divide(placed, finder.routes.rung(device), finder.routes);
            finder.leave_unpinned(device, &others)?;
            finder.leave_in_file(device)?;
            waiting.push(pinned);
        }
        for (device, weights) in waiting.iter_mut().enumerate().filter(|(_, weights)| !weights.is_empty()) {
            if finder.routes.rung(device) == Rung::InPlace {
                finder.import_in_place(device, weights)?;
            }
        }
        finder.share_one_region(&mut waiting)?;
        for (device, weights) in waiting.iter().enumerate() {
            finder.stage(device, weights)?;
        }

        let Finder { mut weights, cargo, pinning, .. } = finder;
        weights.iter_mut().flat_map(Weights::values_mut).for_each(|shards| shards.sort_by_key(|it| it.rows.start));
        let in_ram = placements.iter().zip(&weights).flat_map(|(placed, all)| placed.in_ram().map(|it| &all[&it.id]));
        let shards = in_ram.flatten();
        let unpinned = Size(shards.filter(|it| !it.buffer.is_pinned()).map(|it| it.buffer.len()).sum());
        let warning = pinning
            .shortfall
            .map(|reason| format!("{unpinned} of weights in RAM are not pinned, and are staged: {reason}"));
        Ok(Self { weights, cargo, warning })
    }
}

/// All rows of each weight, at no particular offset.
fn whole<'w>(placed: &DevicePlacement, weights: impl IntoIterator<Item = &'w Weight>) -> Vec<Span> {
    let span = |&weight: &Weight| Span { weight, grain: placed.network.grain(weight), rows: 0..weight.rows, offset: 0 };
    weights.into_iter().map(span).collect()
}

/// The weight where it lies in the source, by part. `None` if that has it in another form.
fn in_source(placed: &DevicePlacement, weight: Weight) -> Option<impl Iterator<Item = (usize, Span)>> {
    let origin = placed.network.origin(weight);
    let grain = placed.network.grain(weight);
    let spans = origin
        .runs
        .iter()
        .map(move |run| (run.part, Span { weight, grain, rows: run.rows.clone(), offset: run.offset }));
    origin.is_in_source(weight).then_some(spans)
}

struct Finder<'a, 'r> {
    placements: &'a [DevicePlacement],
    routes: &'a mut Routes<'r>,
    pinning: Pinning,
    weights: Vec<Weights>,
    cargo: Cargo,
    /// These belong to no device, so that several can use one copy.
    unpinned: Weights,
}

impl Finder<'_, '_> {
    fn deliver(&mut self, device: usize, span: &Span, to: &Buffer) -> Result<()> {
        let origin = self.placements[device].network.origin(span.weight);
        let width = span.weight.row_bytes();
        if origin.recipe.is_some() {
            let origin = origin.slice(span.rows.clone(), 0);
            self.cargo.derivations.push(Derivation { origin, row_bytes: width, device, to: to.clone() });
            return Ok(());
        }
        for run in origin.runs_in(span.rows.clone()) {
            let to = to.slice((run.rows.start - span.rows.start) * width, run.rows.len() * width)?;
            let bytes = run.offset..run.offset + (run.rows.len() - 1) * origin.stride + width;
            let comb = (bytes.len() > to.len()).then_some(Comb { start: run.offset, width, stride: origin.stride });
            let target = to.host().cloned().map_or_else(|_| Target::Device(to.clone()), Target::Host);
            self.cargo.deliveries.push(Delivery { part: run.part, bytes, comb, device, target });
        }
        Ok(())
    }

    /// Puts `spans` into new memory. If that cannot be had, nothing has changed.
    fn allocate(&mut self, device: usize, spans: Vec<Span>, allocate: impl Fn(usize) -> Result<Buffer>) -> Result<()> {
        let limits = self.placements[device].backend().capabilities();
        let spans: Vec<_> = spans.iter().flat_map(|span| span.cut(limits.max_shard())).collect();
        let buffers =
            Packing::new(spans.iter().map(|span| span.bytes().len()), limits.max_buffer).allocate(allocate)?;
        for (span, buffer) in spans.into_iter().zip(buffers) {
            self.deliver(device, &span, &buffer)?;
            self.weights[device].entry(span.weight.id).or_default().push(Shard::new(span.rows, buffer));
        }
        Ok(())
    }

    /// Leaves weights in the mapping or the caller's memory, or else reads them into plain memory.
    fn leave_unpinned(&mut self, device: usize, weights: &[Weight]) -> Result<()> {
        let placed = &self.placements[device];
        for &weight in weights {
            let in_view = |(part, span): (usize, Span)| {
                let bytes = self.routes.readers[part].view.as_ref()?.slice(span.offset, span.bytes().len()).ok()?;
                Some(Shard::new(span.rows, Buffer::unpinned(bytes)))
            };
            let known = self.unpinned.get(&weight.id).cloned();
            match known.or_else(|| in_source(placed, weight)?.map(in_view).collect()) {
                Some(shards) => drop(self.weights[device].insert(weight.id, shards)),
                None => self.allocate(device, whole(placed, [&weight]), |bytes| {
                    HostRegion::allocate(bytes, 1).map(Buffer::unpinned)
                })?,
            }
            self.unpinned.insert(weight.id, self.weights[device][&weight.id].clone());
        }
        Ok(())
    }

    /// Maps the tables that are read by row, whatever the load mode. Only a source that is neither a file nor
    /// memory has to be read whole.
    fn leave_in_file(&mut self, device: usize) -> Result<()> {
        let placed = &self.placements[device];
        for &weight in &placed.in_file {
            let mapped = |(part, span): (usize, Span)| {
                let rows = self.routes.readers[part].map_for_look_ups(span.bytes())?;
                Some(Shard::new(span.rows, Buffer::unpinned(rows)))
            };
            if let Some(shards) = in_source(placed, weight).and_then(|spans| spans.map(mapped).collect()) {
                self.unpinned.entry(weight.id).or_insert(shards);
            }
        }
        self.leave_unpinned(device, &placed.in_file)
    }

    /// Puts weights into host memory of the device's own, for as long as it has any.
    fn stage(&mut self, device: usize, weights: &[Weight]) -> Result<()> {
        let placed = &self.placements[device];
        match self.allocate(device, whole(placed, weights), |bytes| placed.backend().allocate_host(bytes)) {
            Err(error @ Error::OutOfDeviceMemory { .. }) => {
                self.pinning.fall_short(format!("{} has no more host memory", placed.backend().capabilities().name));
                tracing::debug!("{error}");
                let (some, others) = weights.split_at(weights.len() / 2);
                self.leave_unpinned(device, others).and_then(|()| self.stage(device, some))
            }
            other => other,
        }
    }
}
