//! What the benchmarks need from the operating system. It serves the command line alone, and
//! is no part of the library's interface.

use std::{
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::reader::{Reader, SLOT_MARGIN};
use crate::{
    HostRegion, LoadMode, Result, Source,
    arch::read_index,
    host::os,
    source::{Bytes, Part},
    threads,
    units::MIB,
};

/// The files of a model.
pub struct Files(Vec<Part>);

impl Files {
    /// Fails for what cannot be read again, such as a pipe.
    pub fn open(path: &Path) -> Result<Self> {
        let parts = read_index(Source::path(path).open()?)?.parts;
        crate::error::require!(parts.iter().all(|part| !part.is_stream()), "this benchmark needs a file, not a pipe");
        Ok(Self(parts))
    }

    /// Drops the files from the page cache. Returns whether that is known to have worked.
    pub fn evict(&self) -> bool {
        self.0.iter().all(|part| {
            let (Bytes::File { file, .. }, Some(len)) = (&part.bytes, part.len) else { return false };
            // Pages that wait to be written would stay.
            let _ = file.sync_all();
            os::evict_from_page_cache(file, 0..len);
            let cached = HostRegion::map_file(file, 0, len).ok().and_then(|it| os::cached_share(&it.read().ok()?));
            cached.is_some_and(|placed| placed < 0.1)
        })
    }

    /// Bytes a second at which threads that do nothing else read the files in `mode`.
    pub fn read_rate(&self, mode: LoadMode) -> Result<f64> {
        const PIECE: usize = MIB;
        let cores = threads::cores();
        let start = Instant::now();
        for part in &self.0 {
            let reader = Reader::new(part, None, mode, false);
            let len = part.len.unwrap_or(0);
            let next = AtomicUsize::new(0);
            threads::each(0..if reader.is_direct() { 8 } else { cores.min(8) }, |_| {
                let slot = HostRegion::allocate(PIECE + SLOT_MARGIN, 1)?;
                let mut offsets =
                    std::iter::repeat_with(|| next.fetch_add(PIECE, Ordering::Relaxed)).take_while(|&at| at < len);
                offsets.try_for_each(|at| reader.read_to_slot(at..len.min(at + PIECE), &slot).map(drop))
            })?;
        }
        Ok(self.0.iter().filter_map(|part| part.len).sum::<usize>() as f64 / start.elapsed().as_secs_f64())
    }
}

/// Bytes of RAM that can be had without swapping.
pub fn available_memory() -> usize {
    os::available_memory()
}

/// This process's resident set, in bytes.
pub fn resident_bytes() -> usize {
    let Ok(us) = sysinfo::get_current_pid() else { return 0 };
    let mut system = System::new();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[us]),
        false,
        ProcessRefreshKind::nothing().without_tasks().with_memory(),
    );
    system.process(us).map_or(0, |process| process.memory() as usize)
}
