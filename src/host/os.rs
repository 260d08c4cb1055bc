//! Everything that differs between operating systems.
//!
//! Hints are best effort: where one is missing or refused, loading is slower or larger, never wrong.

use std::{fs::File, io, ops::Range};

pub(crate) use hints::*;
use memmap2::{Mmap, MmapMut};

/// Direct reads start and end on multiples of this, in the file and in memory.
pub(crate) const DIRECT_ALIGNMENT: usize = 4096;

pub(crate) fn page_size() -> usize {
    #[cfg(unix)]
    return rustix::param::page_size();
    #[cfg(not(unix))]
    return 4096;
}

/// Reads at an offset, from any number of threads at once.
pub(crate) fn read_at(file: &File, buffer: &mut [u8], offset: usize) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset as u64);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset as u64);
}

/// Makes `link` lead to a file: symbolically where any user may, and else as a second name.
#[cfg(feature = "hub")]
pub(crate) fn link(relative: &std::path::Path, absolute: &std::path::Path, link: &std::path::Path) -> io::Result<()> {
    #[cfg(unix)]
    if std::os::unix::fs::symlink(relative, link).is_ok() {
        return Ok(());
    }
    let _ = relative;
    std::fs::hard_link(absolute, link).or_else(|_| std::fs::rename(absolute, link))
}

/// Bytes of RAM that can be had without swapping, within this process's container.
pub(crate) fn available_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // Without `/proc/meminfo` nothing is known, and asking for the container's limits would panic.
    if system.total_memory() == 0 {
        return usize::MAX;
    }
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    match system.available_memory().min(container) {
        0 => usize::MAX, // The system does not say.
        bytes => bytes as usize,
    }
}

#[cfg(target_os = "linux")]
mod hints {
    use std::{
        num::NonZeroU64,
        os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    };

    use memmap2::{Advice, UncheckedAdvice};

    use super::*;

    /// Huge pages fault in faster, and are quicker for a driver to pin.
    pub(crate) fn prefer_huge_pages(mapping: &MmapMut) {
        let _ = mapping.advise(Advice::HugePage);
    }

    pub(crate) fn expect_look_ups(mapping: &Mmap) {
        let _ = mapping.advise(Advice::Random);
    }

    pub(crate) fn populate(mapping: &Mmap, offset: usize, len: usize) -> bool {
        let error = mapping.advise_range(Advice::PopulateRead, offset, len).err().and_then(|it| it.raw_os_error());
        !matches!(error, Some(libc::EFAULT | libc::EHWPOISON))
    }

    pub(crate) fn release_pages(mapping: &Mmap, offset: usize, len: usize) {
        // SAFETY: the mapping is read-only and backed by a file, so the same bytes fault back in.
        let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) };
    }

    pub(crate) fn evict_from_page_cache(file: &File, bytes: Range<usize>) {
        if let Some(len) = NonZeroU64::new(bytes.len() as u64) {
            let _ = rustix::fs::fadvise(file, bytes.start as u64, Some(len), rustix::fs::Advice::DontNeed);
        }
    }

    /// Opens the file again, so that the caller's own descriptor keeps its flags.
    pub(crate) fn reopen_direct(file: &File) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
    }

    /// The share of a mapped file that is in the page cache, from a sample of its pages.
    pub(crate) fn cached_share(mapping: &[u8]) -> Option<f64> {
        const SAMPLES: usize = 128;
        let mut cached = 0;
        for sample in 0..SAMPLES {
            let byte = mapping.get(mapping.len() / SAMPLES * sample..)?.as_ptr();
            let page = byte.map_addr(|address| address / page_size() * page_size());
            let mut state = 0u8;
            // SAFETY: `page` starts a mapped page, and the call writes one byte for it.
            if unsafe { libc::mincore(page.cast_mut().cast(), 1, &mut state) } != 0 {
                return None;
            }
            cached += usize::from(state & 1);
        }
        Some(cached as f64 / SAMPLES as f64)
    }
}

#[cfg(not(target_os = "linux"))]
mod hints {
    use super::*;

    pub(crate) fn prefer_huge_pages(_: &MmapMut) {}

    pub(crate) fn expect_look_ups(_: &Mmap) {}

    pub(crate) fn populate(_: &Mmap, _: usize, _: usize) -> bool {
        true
    }

    pub(crate) fn release_pages(_: &Mmap, _: usize, _: usize) {}

    pub(crate) fn evict_from_page_cache(_: &File, _: Range<usize>) {}

    pub(crate) fn reopen_direct(_: &File) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn cached_share(_: &[u8]) -> Option<f64> {
        None
    }
}
