//! Host memory that several devices use: imported where they allow it, and staged where not.

use super::{BUFFER_ALIGNMENT, Backend, Buffer, Transfer};
use crate::{Error, HostRegion, Result, host::os};

/// What a region must be aligned to, so that each of `backends` can import it and bind tensors in it.
pub(crate) fn region_alignment<'a>(backends: impl IntoIterator<Item = &'a dyn Backend>) -> usize {
    let wanted = backends.into_iter().filter_map(|backend| backend.capabilities().import_alignment);
    wanted.chain([os::page_size(), BUFFER_ALIGNMENT]).max().unwrap_or(BUFFER_ALIGNMENT)
}

/// Imports `region`, and has the device read both its ends back: drivers have reported success
/// without importing. The ends of a writable region are overwritten for this.
pub(crate) fn import_confirmed(backend: &dyn Backend, region: &HostRegion) -> Result<Buffer> {
    let imported = backend.import(region)?;
    let len = region.len().min(64);
    let ends = [0, region.len() - len];
    let mut expected = Vec::new();
    for offset in ends {
        let end = region.slice(offset, len)?;
        if end.is_writable() {
            end.write()?.iter_mut().zip(1..).for_each(|(byte, value)| *byte = value);
        }
        expected.extend_from_slice(&end.read()?);
    }
    let echo = backend.allocate_host(2 * len)?;
    echo.host()?.write()?.iter_mut().zip(&expected).for_each(|(byte, expected)| *byte = !expected);
    let (first, last) = (imported.slice(ends[0], len)?, imported.slice(ends[1], len)?);
    backend.copy(&[Transfer::new(first, &echo)?, Transfer::new(last, &echo.slice(len, len)?)?])?.wait()?;
    if *echo.host()?.read()? != *expected {
        return Err(Error::import_refused(&backend.capabilities().name, "it read other bytes than the host holds"));
    }
    Ok(imported)
}

/// One range of host memory, as each of several devices sees it.
pub(crate) struct SharedHost {
    pub views: Vec<Buffer>,
    /// For each device, why its view is memory of its own and not the shared region.
    pub refusals: Vec<Option<String>>,
}

impl SharedHost {
    /// Only devices for which `imports` holds are offered the region.
    pub fn new(backends: &[&dyn Backend], bytes: usize, imports: impl Fn(usize) -> bool) -> Result<Self> {
        let region = HostRegion::allocate(bytes, region_alignment(backends.iter().copied()))?;
        let mut shared = Self { views: Vec::new(), refusals: Vec::new() };
        for (index, &backend) in backends.iter().enumerate() {
            let imported = imports(index).then(|| import_confirmed(backend, &region));
            shared.refusals.push(imported.as_ref().and_then(|it| it.as_ref().err()).map(Error::to_string));
            shared.views.push(match imported {
                Some(Ok(view)) => view.slice(0, bytes)?,
                // Aligned like the region, for direct reads.
                _ => {
                    let own = backend.allocate_host(bytes + os::DIRECT_ALIGNMENT)?;
                    own.slice(own.host()?.aligned_interior(os::DIRECT_ALIGNMENT).start, bytes)?
                }
            });
        }
        Ok(shared)
    }

    /// Makes bytes that are in one device's view appear in another's. Free if both imported.
    pub fn relay(&self, from: usize, to: usize, offset: usize, len: usize) -> Result<()> {
        let (from, to) = (self.views[from].host()?, self.views[to].host()?);
        if from.as_ptr() == to.as_ptr() {
            return Ok(());
        }
        to.slice(offset, len)?.copy_from(&from.slice(offset, len)?)
    }
}
