//! Finds memory for every weight, and lists the bytes that must be moved there.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    delivery::{Delivery, Target},
    route::{Routes, brief},
    windows::{self, Imported, Span},
};
use crate::{
    HostRegion, Result,
    arch::Network,
    backend::{Shard, region_alignment},
    graph::Weight,
    plan::{Packing, Rung, Share},
};

/// One device's shards, by weight id.
pub(crate) type Weights = BTreeMap<usize, Vec<Shard>>;

pub(crate) struct Homes {
    /// For each share.
    pub weights: Vec<Weights>,
    pub deliveries: Vec<Delivery>,
}

impl Homes {
    /// A device that refuses an import moves down the ladder in `routes`.
    pub fn find(network: &Network, shares: &[Share], routes: &mut Routes<'_>) -> Result<Self> {
        let _span = tracing::info_span!("allocate").entered();
        let homes = Self { weights: vec![Weights::new(); shares.len()], deliveries: Vec::new() };
        let mut finder = Finder { network, shares, homes };
        let with_host_weights = || (0..shares.len()).filter(|&device| !shares[device].on_host.is_empty());
        for (device, share) in shares.iter().enumerate() {
            finder.allocate(device, finder.whole(&share.on_device), Place::Device)?;
        }
        for device in with_host_weights() {
            if routes.rung(device) == Rung::InPlace {
                match finder.import_in_place(device, routes) {
                    Ok(imported) => finder.accept(device, imported)?,
                    Err(error) => routes.demote(device, Rung::Shared, brief(&error)),
                }
            }
        }
        let sharing: Vec<_> = with_host_weights().filter(|&device| routes.rung(device) == Rung::Shared).collect();
        if !sharing.is_empty() {
            finder.share_one_region(&sharing, routes)?;
        }
        for device in with_host_weights().filter(|&device| routes.rung(device) == Rung::Staged) {
            finder.allocate(device, finder.whole(&shares[device].on_host), Place::Host)?;
        }
        let mut homes = finder.homes;
        homes
            .weights
            .iter_mut()
            .flat_map(Weights::values_mut)
            .for_each(|shards| shards.sort_by_key(|it| it.rows.start));
        Ok(homes)
    }
}

#[derive(Clone, Copy)]
enum Place {
    Device,
    Host,
}

struct Finder<'a> {
    network: &'a Network,
    shares: &'a [Share],
    homes: Homes,
}

impl Finder<'_> {
    /// Whole weights, at their offsets in the source.
    fn whole<'w>(&self, weights: impl IntoIterator<Item = &'w Weight>) -> Vec<Span> {
        let span = |&weight: &Weight| {
            let offset = self.network.origin(weight).runs[0].offset;
            Span { weight, grain: self.network.grain(weight), rows: 0..weight.rows, offset }
        };
        weights.into_iter().map(span).collect()
    }

    fn deliver(&mut self, device: usize, span: &Span, target: Target) {
        let origin = &self.network.origin(span.weight).runs[0];
        let start = origin.offset + span.rows.start * span.weight.row_bytes();
        let bytes = start..start + span.bytes().len();
        self.homes.deliveries.push(Delivery { part: origin.part, bytes, device, target });
    }

    /// Puts `spans` into memory that the device allocates.
    fn allocate(&mut self, device: usize, spans: Vec<Span>, place: Place) -> Result<()> {
        let backend = self.shares[device].backend();
        let limits = backend.capabilities();
        let spans: Vec<_> = spans.iter().flat_map(|span| span.cut(limits.max_shard())).collect();
        let buffers = Packing::new(spans.iter().map(|span| span.bytes().len()), limits.max_buffer).allocate(
            |bytes| match place {
                Place::Device => backend.allocate(bytes),
                Place::Host => backend.allocate_host(bytes),
            },
        )?;
        for (span, buffer) in spans.into_iter().zip(buffers) {
            let target =
                buffer.host().map_or_else(|_| Target::Device(buffer.clone()), |host| Target::Host(host.clone()));
            self.deliver(device, &span, target);
            self.homes.weights[device].entry(span.weight.id).or_default().push(Shard::new(span.rows, buffer));
        }
        Ok(())
    }

    fn accept(&mut self, device: usize, imported: Imported) -> Result<()> {
        for (weight, shard) in imported.shards {
            self.homes.weights[device].entry(weight.id).or_default().push(shard);
        }
        self.allocate(device, imported.left_over, Place::Host)
    }

    fn import_in_place(&self, device: usize, routes: &Routes<'_>) -> Result<Imported> {
        let Share { on_host, .. } = &self.shares[device];
        let backend = self.shares[device].backend();
        let alignment = backend.capabilities().import_alignment.unwrap_or(1);
        let chunk = backend.capabilities().max_buffer / alignment * alignment;
        let mut all = Imported::default();
        for (part, reader) in routes.readers.iter().enumerate() {
            let Some(view) = &reader.view else { continue };
            let spans = self.whole(on_host.iter().filter(|weight| self.network.origin(**weight).runs[0].part == part));
            let Imported { shards, left_over } = windows::import(backend, view, &spans, alignment, chunk)?;
            all.shards.extend(shards);
            all.left_over.extend(left_over);
        }
        Ok(all)
    }

    /// Lays the host weights of `devices` out in one region, once each, with no row across two chunks.
    fn share_one_region(&mut self, devices: &[usize], routes: &mut Routes<'_>) -> Result<()> {
        let shares = self.shares;
        let backends = || devices.iter().map(|&device| shares[device].backend());
        let alignment = region_alignment(backends());
        let chunk = backends().map(|it| it.capabilities().max_buffer).min().unwrap_or(0) / alignment * alignment;
        let weights: BTreeSet<_> = devices.iter().flat_map(|&device| &shares[device].on_host).collect();
        let mut spans: Vec<_> = self.whole(weights).iter().flat_map(|span| span.cut(chunk)).collect();
        let packing = Packing::new(spans.iter().map(|span| span.bytes().len()), chunk);
        for (span, (index, bytes)) in spans.iter_mut().zip(packing.items) {
            span.offset = index * chunk + bytes.start;
        }
        let region = HostRegion::allocate(spans.last().map_or(0, |span| span.bytes().end), alignment)?;

        // Pages that no device imports are never written, and so take no RAM.
        let mut readers = BTreeMap::new();
        for &device in devices {
            let ours = Vec::from_iter(
                spans.iter().filter(|span| shares[device].on_host.binary_search(&span.weight).is_ok()).cloned(),
            );
            match windows::import(shares[device].backend(), &region, &ours, alignment, chunk) {
                Ok(imported) => {
                    self.accept(device, imported)?;
                    readers.extend(ours.iter().map(|span| (span.weight, device)));
                }
                Err(error) => routes.demote(device, Rung::Staged, brief(&error)),
            }
        }
        for span in &spans {
            if let Some(&device) = readers.get(&span.weight) {
                self.deliver(device, span, Target::Host(region.slice(span.offset, span.bytes().len())?));
            }
        }
        Ok(())
    }
}
