//! Moves the bytes. Cursors read into their slots of one ring of shared host memory, and each device
//! copies its own tensors out while the next reads proceed.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use super::{
    delivery::{Batch, Delivery, Target, batches},
    derive::{Sources, derive},
    homes::Cargo,
    reader::{Reader, SLOT_MARGIN},
    route::Routes,
    windows::widen,
};
use crate::{
    Error, OnProgress, Result,
    backend::{Backend, Pending, SharedHost, Transfer, region_alignment},
    plan::Rung,
    threads,
    units::MIB,
};

/// One read. Small enough to be still in the processor's cache when a device copies it.
const PIECE: usize = MIB;
const SLOT: usize = PIECE + SLOT_MARGIN;
const SLOTS_PER_CURSOR: usize = 3;
/// What a cursor takes at a time, and what a device imports at a time to upload in place.
const WINDOW: usize = 16 * MIB;
const WINDOWS_PER_CURSOR: usize = 2;
/// More readers than this gain nothing for one device.
const MAX_CURSORS_PER_DEVICE: usize = 4;
/// Direct reads have no read-ahead, so a disk needs several at once.
const MIN_DIRECT_CURSORS: usize = 4;

pub(crate) fn deliver(
    cargo: &Cargo,
    backends: &[&dyn Backend],
    routes: &mut Routes<'_>,
    progress: Option<&OnProgress>,
) -> Result<()> {
    let _span = tracing::info_span!("upload").entered();
    let (sources, catches) = Sources::for_load(&cargo.derivations, routes)?;
    let total = move_bytes(&[&cargo.deliveries[..], &catches].concat(), backends, routes, progress)?;
    derive(&cargo.derivations, &sources, backends, || progress.map_or(Ok(()), |it| it.report(total, total)))
}

/// Returns how many it read.
fn move_bytes(
    deliveries: &[Delivery],
    backends: &[&dyn Backend],
    routes: &mut Routes<'_>,
    progress: Option<&OnProgress>,
) -> Result<usize> {
    let readers = &routes.readers;
    let one_pass = readers.iter().any(|reader| reader.part.is_stream());
    let mut queues = Vec::from_iter((0..if one_pass { 1 } else { backends.len() }).map(|_| Queue::default()));
    for batch in batches(deliveries, WINDOW, |part| readers[part].origin())? {
        let least_busy =
            batch.deliveries.iter().map(|it| it.device).min_by_key(|&it| queues.get(it).map(|it| it.batches.len()));
        queues[least_busy.filter(|_| !one_pass).unwrap_or(0)].batches.push(batch);
    }
    let cores = threads::cores();
    let wanted = if readers.iter().any(Reader::is_direct) { cores.max(MIN_DIRECT_CURSORS) } else { cores };
    let each = if one_pass { 1 } else { wanted.div_ceil(queues.len()).min(MAX_CURSORS_PER_DEVICE) };
    let cursors = Vec::from_iter(queues.iter().flat_map(|queue| vec![queue; each.min(queue.batches.len())]));

    // Columns of a tensor are packed behind the piece that they came in.
    let slot_bytes = if deliveries.iter().any(|it| it.comb.is_some()) { SLOT + PIECE } else { SLOT };
    let ring_bytes = cursors.len().max(1) * SLOTS_PER_CURSOR * slot_bytes;
    let ring = SharedHost::new(backends, ring_bytes, |device| routes.rung(device) != Rung::Staged)?;
    let total = queues.iter().flat_map(|queue| &queue.batches).map(|batch| batch.bytes.len()).sum();
    let shared = Pipeline {
        backends,
        routes,
        ring: &ring,
        slot_bytes,
        progress,
        done: Mutex::new(0),
        total,
        failed: false.into(),
    };
    shared.advance(0)?;
    threads::each(cursors.into_iter().enumerate(), |(index, queue)| {
        let cursor = Cursor { shared: &shared, index, slots: Default::default(), pieces: 0, windows: VecDeque::new() };
        cursor.drain(queue).inspect_err(|_| shared.failed.store(true, Ordering::Relaxed))
    })?;
    for (device, refusal) in ring.refusals.into_iter().enumerate() {
        if let (Some(reason), Rung::Shared) = (refusal, routes.rung(device)) {
            routes.demote(device, Rung::Staged, reason);
        }
    }
    Ok(total)
}

#[derive(Default)]
struct Queue {
    batches: Vec<Batch>,
    next: AtomicUsize,
}

struct Pipeline<'a> {
    backends: &'a [&'a dyn Backend],
    routes: &'a Routes<'a>,
    ring: &'a SharedHost,
    slot_bytes: usize,
    progress: Option<&'a OnProgress>,
    done: Mutex<usize>,
    total: usize,
    failed: AtomicBool,
}

impl Pipeline<'_> {
    fn advance(&self, bytes: usize) -> Result<()> {
        let mut done = self.done.lock();
        *done += bytes;
        if self.failed.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        let reported = self.progress.map_or(Ok(()), |progress| progress.report(*done, self.total));
        reported.inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
    }
}

type Copies = Vec<Box<dyn Pending>>;

fn finish(copies: Copies) -> Result<()> {
    copies.into_iter().try_for_each(|mut copy| copy.wait())
}

struct Cursor<'a> {
    shared: &'a Pipeline<'a>,
    index: usize,
    /// The copies that still read each slot.
    slots: [Copies; SLOTS_PER_CURSOR],
    pieces: usize,
    /// The copies that still read imported windows.
    windows: VecDeque<(&'a Batch, Copies)>,
}

impl<'a> Cursor<'a> {
    fn drain(mut self, queue: &'a Queue) -> Result<()> {
        while let Some(batch) = queue.batches.get(queue.next.fetch_add(1, Ordering::Relaxed)) {
            let _span = tracing::debug_span!("window", part = batch.part, offset = batch.bytes.start).entered();
            let reader = &self.shared.routes.readers[batch.part];
            let (copies, rest) = self.copy_in_place(batch, reader)?;
            for piece in batches(&rest, PIECE, |_| reader.origin())? {
                self.copy_through_ring(&piece, reader)?;
            }
            let in_flight = if copies.is_empty() { 0 } else { WINDOWS_PER_CURSOR - 1 };
            self.windows.push_back((batch, copies));
            self.retire(in_flight)?;
        }
        self.slots.iter_mut().map(std::mem::take).try_for_each(finish)?;
        self.retire(0)
    }

    /// Waits for the oldest windows, which releases their imports and then their pages.
    fn retire(&mut self, keep: usize) -> Result<()> {
        for (batch, copies) in self.windows.drain(..self.windows.len().saturating_sub(keep)) {
            finish(copies)?;
            self.shared.routes.readers[batch.part].release(batch.bytes.clone());
            self.shared.advance(batch.bytes.len())?;
        }
        Ok(())
    }

    /// Starts the copies that need no read. Returns them, and the deliveries that do need one.
    fn copy_in_place(&self, batch: &Batch, reader: &Reader<'_>) -> Result<(Copies, Vec<Delivery>)> {
        let Pipeline { backends, routes, .. } = self.shared;
        let mut copies = Copies::new();
        let mut rest = batch.deliveries.clone();
        let Some(view) = reader.view.as_ref().filter(|_| routes.upload_in_place) else { return Ok((copies, rest)) };
        for (device, &backend) in
            backends.iter().enumerate().filter(|&(device, _)| routes.rung(device) == Rung::InPlace)
        {
            let ours =
                |it: &Delivery| it.device == device && it.comb.is_none() && matches!(it.target, Target::Device(_));
            let alignment = region_alignment([backend]);
            let window = widen(&batch.bytes, &view.aligned_interior(alignment), alignment);
            if window.is_empty() || !rest.iter().any(ours) {
                continue;
            }
            let pages = view.slice(window.start, window.len())?;
            let Some(Ok(imported)) = pages.populate().then(|| backend.import(&pages)) else { continue };
            let mut transfers = Vec::new();
            for delivery in Vec::from_iter(rest.extract_if(.., |it| ours(it))) {
                if let Some(Delivery { bytes, target: Target::Device(to), .. }) = delivery.within(window.clone())? {
                    transfers.push(Transfer::new(imported.slice(bytes.start - window.start, bytes.len())?, &to)?);
                }
                rest.extend(
                    delivery.within(0..window.start)?.into_iter().chain(delivery.within(window.end..usize::MAX)?),
                );
            }
            copies.push(backend.copy(&transfers)?);
        }
        Ok((copies, rest))
    }

    fn copy_through_ring(&mut self, piece: &Batch, reader: &Reader<'_>) -> Result<()> {
        if let ([Delivery { target: Target::Host(region), comb: None, .. }], false) =
            (&piece.deliveries[..], reader.is_direct())
        {
            return reader.read_exactly(piece.bytes.start, region);
        }
        let Pipeline { backends, ring, slot_bytes, .. } = self.shared;
        let slot = self.pieces % SLOTS_PER_CURSOR;
        self.pieces += 1;
        finish(std::mem::take(&mut self.slots[slot]))?;

        // The read lands in the first device's view, so that a device that stages costs no extra copy.
        let first = piece.deliveries[0].device;
        let slot_start = (self.index * SLOTS_PER_CURSOR + slot) * slot_bytes;
        let landing = ring.views[first].host()?;
        let start = slot_start + reader.read_to_slot(piece.bytes.clone(), &landing.slice(slot_start, SLOT)?)?;
        let mut transfers = vec![Vec::new(); backends.len()];
        let mut packed_end = slot_start + SLOT;
        for Delivery { bytes, device, target, comb, .. } in &piece.deliveries {
            let offset = start + bytes.start - piece.bytes.start;
            let len = bytes.len();
            let source = landing.slice(offset, len)?;
            let view = &ring.views[*device];
            match (target, comb) {
                (Target::Host(region), None) => region.copy_from(&source)?,
                (Target::Host(region), Some(comb)) => comb.gather(&source.read()?, bytes.start, &mut region.write()?),
                (Target::Device(to), None) => {
                    ring.relay(first, *device, offset, len)?;
                    transfers[*device].push(Transfer::new(view.slice(offset, len)?, to)?);
                }
                (Target::Device(to), Some(comb)) => {
                    let packed = view.slice(packed_end, to.len())?;
                    packed_end += to.len();
                    comb.gather(&source.read()?, bytes.start, &mut packed.host()?.write()?);
                    transfers[*device].push(Transfer::new(packed, to)?);
                }
            }
        }
        for (backend, transfers) in backends.iter().zip(transfers).filter(|(_, transfers)| !transfers.is_empty()) {
            self.slots[slot].push(backend.copy(&transfers)?);
        }
        Ok(())
    }
}
