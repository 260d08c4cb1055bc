//! Makes the weights that have a recipe.

use std::{collections::BTreeMap, ops::Range};

use super::{
    delivery::{Delivery, Target},
    route::Routes,
};
use crate::{
    HostRegion, Result,
    backend::{Backend, Buffer, Transfer},
    network::{Extent, Origin},
    source::Part,
    threads,
    units::MIB,
};

/// What one thread makes at a time.
const PIECE: usize = 4 * MIB;

/// Rows of a weight that must be made, and where they go.
pub(super) struct Derivation {
    pub origin: Origin,
    pub row_bytes: usize,
    pub device: usize,
    pub to: Buffer,
}

/// What recipes read. A stream cannot go back, so its bytes are caught as they pass.
pub(super) struct Sources<'a> {
    parts: Vec<&'a Part>,
    /// By part and first byte.
    caught: BTreeMap<(usize, usize), HostRegion>,
}

impl<'a> Sources<'a> {
    pub fn new(parts: impl IntoIterator<Item = &'a Part>) -> Self {
        Self { parts: parts.into_iter().collect(), caught: BTreeMap::new() }
    }

    /// Also returns the deliveries that catch what is needed of streams.
    pub fn for_load(derivations: &[Derivation], routes: &Routes<'a>) -> Result<(Self, Vec<Delivery>)> {
        let mut it = Self::new(routes.readers.iter().map(|reader| reader.part));
        let mut deliveries = Vec::new();
        for Extent { part, bytes } in derivations.iter().flat_map(|it| &it.origin.recipe).flat_map(|it| &it.sources) {
            if it.parts[*part].is_stream() && !it.caught.contains_key(&(*part, bytes.start)) {
                let region = HostRegion::allocate(bytes.len(), 1)?.slice(0, bytes.len())?;
                it.caught.insert((*part, bytes.start), region.clone());
                let target = Target::Host(region);
                deliveries.push(Delivery { part: *part, bytes: bytes.clone(), comb: None, device: 0, target });
            }
        }
        Ok((it, deliveries))
    }

    /// The first `row_bytes` of these rows, packed.
    pub fn rows(&self, origin: &Origin, rows: Range<usize>, row_bytes: usize) -> Result<Vec<u8>> {
        let mut packed = Vec::with_capacity(rows.len() * row_bytes);
        for run in origin.runs_in(rows) {
            let wanted = run.offset..run.offset + (run.rows.len() - 1) * origin.stride + row_bytes;
            let bytes = match &origin.recipe {
                Some(recipe) => recipe.bytes(&|source, bytes| self.read(&recipe.sources[source], bytes), wanted)?,
                None => self.read(&Extent { part: run.part, bytes: 0..wanted.end }, wanted)?,
            };
            bytes.chunks(origin.stride).for_each(|row| packed.extend_from_slice(&row[..row_bytes]));
        }
        Ok(packed)
    }

    fn read(&self, source: &Extent, bytes: Range<usize>) -> Result<Vec<u8>> {
        if let Some(region) = self.caught.get(&(source.part, source.bytes.start)) {
            return Ok(region.slice(bytes.start, bytes.len())?.read()?.to_vec());
        }
        let mut read = vec![0; bytes.len()];
        self.parts[source.part].read_exact_at(source.bytes.start + bytes.start, &mut read).map(|()| read)
    }
}

/// `go_on` says whether the load has been cancelled.
pub(super) fn derive(
    derivations: &[Derivation],
    sources: &Sources<'_>,
    backends: &[&dyn Backend],
    go_on: impl Fn() -> Result<()>,
) -> Result<()> {
    for (device, &backend) in backends.iter().enumerate() {
        let pieces = derivations.iter().filter(|it| it.device == device).flat_map(|derivation| {
            let rows = derivation.to.len() / derivation.row_bytes;
            // A smaller piece would be made again for each part of it.
            let grain = derivation.origin.recipe.as_ref().map_or(0, |recipe| recipe.grain);
            let step = (PIECE.max(grain).min(backend.capabilities().max_buffer) / derivation.row_bytes).max(1);
            (0..rows).step_by(step).map(move |first| (derivation, first..rows.min(first + step)))
        });
        let pieces = Vec::from_iter(pieces);
        let mut staging = None;
        for together in pieces.chunks(threads::cores()) {
            go_on()?;
            let made = threads::share_out(together, |(it, rows)| sources.rows(&it.origin, rows.clone(), it.row_bytes));
            for ((derivation, rows), bytes) in together.iter().zip(made) {
                let bytes = bytes?;
                let to = derivation.to.slice(rows.start * derivation.row_bytes, bytes.len())?;
                put(backend, &bytes, &to, &mut staging)?;
            }
        }
    }
    Ok(())
}

/// `staging` grows to the largest piece.
fn put(backend: &dyn Backend, bytes: &[u8], to: &Buffer, staging: &mut Option<Buffer>) -> Result<()> {
    if let Ok(region) = to.host() {
        return region.write().map(|mut target| target.copy_from_slice(bytes));
    }
    let kept = staging.take().filter(|buffer| buffer.len() >= bytes.len());
    let buffer = staging.insert(kept.map_or_else(|| backend.allocate_host(bytes.len()), Ok)?).slice(0, bytes.len())?;
    buffer.host()?.write()?.copy_from_slice(bytes);
    backend.copy(&[Transfer::new(buffer, to)?])?.wait()
}
