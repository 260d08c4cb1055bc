//! Reads ranges of one part into host memory, in the chosen mode.

use std::{
    fs::File,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
};

use crate::{
    HostRegion, LoadMode, Result,
    host::os::{self, DIRECT_ALIGNMENT},
    source::{Bytes, Part},
};

/// What a slot needs beyond its piece, since a direct read is widened at both ends.
pub(super) const SLOT_MARGIN: usize = 2 * DIRECT_ALIGNMENT;

pub(super) struct Reader<'a> {
    pub part: &'a Part,
    /// The caller's bytes, or the file's mapping.
    pub view: Option<HostRegion>,
    copy_from_view: bool,
    direct: Option<File>,
    direct_refused: AtomicBool,
    /// Whether finished ranges leave the page cache, which could not hold the model anyway.
    evict: bool,
}

impl<'a> Reader<'a> {
    pub fn new(part: &'a Part, view: Option<HostRegion>, mode: LoadMode, evict: bool) -> Self {
        let direct = match &part.bytes {
            Bytes::File { file, .. } if mode == LoadMode::Direct => os::reopen_direct(file)
                .inspect_err(|error| tracing::info!("{}: no direct reads ({error}); using the page cache", part.name))
                .ok(),
            _ => None,
        };
        Self { part, view, copy_from_view: mode == LoadMode::Mmap, direct, direct_refused: false.into(), evict }
    }

    /// Where offset zero lies, in memory or else in the file. Pieces are cut on a grid from there.
    pub fn origin(&self) -> usize {
        match (&self.view, &self.part.bytes) {
            (Some(view), _) => view.as_ptr().addr(),
            (None, Bytes::File { start, .. }) => *start,
            (None, _) => 0,
        }
    }

    pub fn is_direct(&self) -> bool {
        self.direct.is_some() && !self.direct_refused.load(Ordering::Relaxed)
    }

    /// Reads `bytes` somewhere into an aligned slot, and returns where they start.
    pub fn read_to_slot(&self, bytes: Range<usize>, slot: &HostRegion) -> Result<usize> {
        if let (Some(file), Bytes::File { start, .. }, true) = (&self.direct, &self.part.bytes, self.is_direct()) {
            let lead = (start + bytes.start) % DIRECT_ALIGNMENT;
            let widened = slot.slice(0, (lead + bytes.len()).next_multiple_of(DIRECT_ALIGNMENT))?;
            match os::read_at(file, &mut widened.write()?, start + bytes.start - lead) {
                Ok(count) if count >= lead + bytes.len() => return Ok(lead),
                // A plain read gets the rest, or explains why there is none.
                Ok(_) => {}
                Err(error) if self.direct_refused.swap(true, Ordering::Relaxed) => drop(error),
                Err(error) => {
                    tracing::info!("{}: a direct read failed ({error}); using the page cache", self.part.name)
                }
            }
        }
        self.read_exactly(bytes.start, &slot.slice(0, bytes.len())?).map(|()| 0)
    }

    pub fn read_exactly(&self, offset: usize, into: &HostRegion) -> Result<()> {
        let mapped = self.view.as_ref().filter(|_| self.copy_from_view).map(|view| view.slice(offset, into.len()));
        match mapped.transpose()? {
            Some(source) if source.populate() => into.copy_from(&source),
            _ => self.part.read_exact_at(offset, &mut into.write()?),
        }
    }

    /// A mapping of these bytes of a file, for which the system does not read ahead.
    pub fn map_for_look_ups(&self, bytes: Range<usize>) -> Option<HostRegion> {
        let Bytes::File { file, start } = &self.part.bytes else { return None };
        // Touching a mapping beyond the end of its file kills the process.
        let mapping = (bytes.end <= self.part.present_len())
            .then(|| HostRegion::map_file(file, start + bytes.start, bytes.len()));
        mapping?.ok().inspect(HostRegion::expect_look_ups)
    }

    /// Lets go of the pages of a range that has been delivered.
    pub fn release(&self, bytes: Range<usize>) {
        if let Some(Ok(pages)) = self.view.as_ref().map(|view| view.slice(bytes.start, bytes.len())) {
            pages.release_pages();
        }
        if let (Bytes::File { file, start }, true) = (&self.part.bytes, self.evict) {
            os::evict_from_page_cache(file, start + bytes.start..start + bytes.end);
        }
    }
}
