//! The import ladder: how each part of the model is read, and how each device gets at it.

use super::reader::Reader;
use crate::{
    Error, HostRegion, LoadMode, LoadOptions, Result,
    backend::{Backend, import_confirmed, region_alignment},
    host::os,
    plan::Rung,
    source::{Bytes, Part},
};

/// A file counts as cached if this much of it is.
const CACHED: f64 = 0.9;

pub(crate) struct Routes<'a> {
    pub(super) readers: Vec<Reader<'a>>,
    /// For each device: its rung, and why it is not on a better one.
    pub rungs: Vec<(Rung, String)>,
    /// Whether uploads, too, come straight from the mapping or the caller's bytes.
    pub(super) upload_in_place: bool,
    /// What `Auto` came to.
    pub mode: LoadMode,
}

impl<'a> Routes<'a> {
    /// Probes the devices. Reads no weights, beyond a few bytes to confirm an import.
    pub fn find(parts: &'a [Part], backends: &[&dyn Backend], options: &LoadOptions) -> Result<Self> {
        let _span = tracing::info_span!("probe imports").entered();
        let views = parts.iter().map(|part| view(part, options.mode)).collect::<Result<Vec<_>>>()?;
        let region = HostRegion::allocate(1, region_alignment(backends.iter().copied()))?;
        let rung = |&backend: &&dyn Backend| match options.shared_host {
            true => climb(backend, &views, &region),
            false => (Rung::Staged, "shared host memory is turned off".to_owned()),
        };
        let rungs: Vec<_> = backends.iter().map(rung).collect();

        let files = || parts.iter().zip(&views).filter(|(part, _)| matches!(part.bytes, Bytes::File { .. }));
        let cached =
            files().all(|(_, view)| view.as_ref().and_then(cached_share).is_none_or(|placed| placed >= CACHED));
        let exceeds_ram = files().filter_map(|(part, _)| part.len).sum::<usize>() > os::available_memory();
        let mode = match options.mode {
            _ if files().next().is_none() && views.iter().all(Option::is_some) => LoadMode::Mmap,
            _ if files().next().is_none() => LoadMode::Stream,
            LoadMode::Auto if !cached => LoadMode::Direct,
            LoadMode::Auto if rungs.iter().any(|(rung, _)| *rung == Rung::InPlace) => LoadMode::Mmap,
            LoadMode::Auto => LoadMode::Stream,
            chosen => chosen,
        };
        // Unless asked to copy from the mapping, a device that cannot import it gets plain reads,
        // which take no page faults.
        let reads = if options.mode == LoadMode::Auto && mode == LoadMode::Mmap { LoadMode::Stream } else { mode };
        let readers = parts.iter().zip(views).map(|(part, view)| Reader::new(part, view, reads, exceeds_ram)).collect();
        Ok(Self { readers, rungs, upload_in_place: mode == LoadMode::Mmap, mode })
    }

    /// Keeps the devices at these places, in this order.
    pub fn keep(&mut self, devices: impl Iterator<Item = usize>) {
        self.rungs = devices.map(|device| self.rungs[device].clone()).collect();
    }

    /// Whether weights can stay where they are, in a mapping or the caller's memory.
    pub fn all_in_view(&self) -> bool {
        self.readers.iter().all(|reader| reader.view.is_some())
    }

    /// Whether the caller holds all the bytes.
    pub(super) fn is_all_in_memory(&self) -> bool {
        self.readers.iter().all(|reader| matches!(reader.part.bytes, Bytes::Memory(_)))
    }

    pub fn has_files(&self) -> bool {
        self.readers.iter().any(|reader| matches!(reader.part.bytes, Bytes::File { .. }))
    }

    pub fn maps_files(&self) -> bool {
        self.mappings().next().is_some()
    }

    /// Whether `region` is part of a file's mapping.
    pub fn is_mapped(&self, region: &HostRegion) -> bool {
        let address = region.as_ptr().addr();
        self.mappings()
            .any(|mapping| (mapping.as_ptr().addr()..mapping.as_ptr().addr() + mapping.len()).contains(&address))
    }

    fn mappings(&self) -> impl Iterator<Item = &HostRegion> {
        self.readers
            .iter()
            .filter(|reader| matches!(reader.part.bytes, Bytes::File { .. }))
            .flat_map(|reader| &reader.view)
    }

    pub(super) fn demote(&mut self, device: usize, rung: Rung, reason: impl ToString) {
        self.rungs[device] = (rung, reason.to_string());
    }

    pub fn rung(&self, device: usize) -> Rung {
        self.rungs[device].0
    }
}

/// The part as memory, if it is that or may be mapped.
fn view(part: &Part, mode: LoadMode) -> Result<Option<HostRegion>> {
    match (&part.bytes, part.len, mode) {
        (Bytes::Memory(region), ..) => Ok(Some(region.clone())),
        (Bytes::File { file, start }, Some(len), LoadMode::Auto | LoadMode::Mmap) => {
            // Touching a mapping beyond the end of its file kills the process.
            if part.present_len() < len {
                return Err(part.cut_short(len, part.present_len()));
            }
            match HostRegion::map_file(file, *start, len) {
                Err(error) if mode == LoadMode::Mmap => {
                    let reason = format!("cannot be mapped ({error}); use another load mode");
                    Err(Error::io(&part.name, std::io::Error::new(error.kind(), reason)))
                }
                mapping => Ok(mapping.ok()),
            }
        }
        _ => Ok(None),
    }
}

fn cached_share(mapping: &HostRegion) -> Option<f64> {
    os::cached_share(&mapping.read().ok()?)
}

/// The first rung that works for this device.
fn climb(backend: &dyn Backend, views: &[Option<HostRegion>], region: &HostRegion) -> (Rung, String) {
    let alignment = region_alignment([backend]);
    let in_place = views.iter().try_for_each(|view| {
        let view = view.as_ref().ok_or("the model is read, not mapped")?;
        let interior = view.aligned_interior(alignment);
        if interior.is_empty() {
            return Err("the model is smaller than a page".to_owned());
        }
        let page = view.slice(interior.start, alignment).and_then(|page| import_confirmed(backend, &page));
        page.map(drop).map_err(|error| format!("the model's own bytes were refused ({})", brief(&error)))
    });
    match in_place {
        Ok(()) => (Rung::InPlace, "it imports the model's own bytes".to_owned()),
        Err(reason) => match import_confirmed(backend, region) {
            Ok(_) => (Rung::Shared, reason),
            Err(error) => (Rung::Staged, brief(&error)),
        },
    }
}

/// An import's error, less the device's name.
pub(super) fn brief(error: &Error) -> String {
    match error {
        Error::ImportRefused { reason, .. } => reason.clone(),
        other => other.to_string(),
    }
}
