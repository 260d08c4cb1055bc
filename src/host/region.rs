//! Reference-counted host memory that threads and devices share.

use std::{
    any::Any,
    fmt,
    fs::File,
    io,
    ops::{Deref, DerefMut, Range},
    slice,
    sync::Arc,
};

use memmap2::{Mmap, MmapMut, MmapOptions};

use super::{
    claims::{ClaimId, Claims, Fence, Holder},
    os,
};
use crate::{Error, Result, error::require};

/// A view of host memory that keeps the memory alive. Clones and slices share it.
///
/// Threads borrow the bytes through guards, which are checked against each other like a
/// `RefCell`'s. A borrow waits for work in flight on a Vulkan device that writes the bytes, and such work
/// cannot start while they are borrowed.
#[derive(Clone)]
pub struct HostRegion {
    memory: Arc<Memory>,
    addresses: Range<usize>,
}

struct Memory {
    owner: Owner,
    claims: Claims,
}

#[allow(dead_code, reason = "an owner is held only to be dropped")]
enum Owner {
    Anonymous(MmapMut),
    File(Mmap),
    Caller(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Device(Arc<dyn Any + Send + Sync>),
}

impl HostRegion {
    /// Allocates zeroed, anonymous, private memory: the kind that every driver imports.
    ///
    /// The address and the length are multiples of `alignment`, and of the page size.
    pub fn allocate(bytes: usize, alignment: usize) -> Result<Self> {
        require!(alignment.is_power_of_two(), "an alignment must be a power of two, not {alignment}");
        let alignment = alignment.max(os::page_size());
        let failed = |cause| Error::OutOfHostMemory { bytes, cause };
        let padded = alignment.checked_mul(2).and_then(|slack| slack.checked_add(bytes));
        let padded = padded.ok_or_else(|| failed(io::ErrorKind::OutOfMemory.into()))?;
        let mut mapping = MmapMut::map_anon(padded).map_err(failed)?;
        os::prefer_huge_pages(&mapping);
        let start = mapping.as_mut_ptr().expose_provenance().next_multiple_of(alignment);
        Ok(Self::new(Owner::Anonymous(mapping), start, bytes.max(1).next_multiple_of(alignment)))
    }

    /// Wraps the caller's bytes where they are, read-only.
    pub(crate) fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        // Behind the Arc the value is never moved or borrowed mutably, so its slice stays valid.
        let owner = Arc::new(bytes);
        let bytes = (*owner).as_ref();
        let (start, len) = (bytes.as_ptr().expose_provenance(), bytes.len());
        Self::new(Owner::Caller(owner), start, len)
    }

    pub(crate) fn map_file(file: &File, offset: usize, len: usize) -> io::Result<Self> {
        // SAFETY: the mapping is read-only. Nothing can guard against another program that changes
        // the file meanwhile; `LoadMode` says so, and names the modes that map nothing.
        let mapping = unsafe { MmapOptions::new().offset(offset as u64).len(len).map(file)? };
        let start = mapping.as_ptr().expose_provenance();
        Ok(Self::new(Owner::File(mapping), start, len))
    }

    /// Wraps memory that a device has mapped.
    ///
    /// # Safety
    /// `start` must point to `len` writable bytes that live as long as `owner`, and that the host
    /// reaches in no other way.
    pub(crate) unsafe fn from_device(owner: Arc<dyn Any + Send + Sync>, start: *mut u8, len: usize) -> Self {
        Self::new(Owner::Device(owner), start.expose_provenance(), len)
    }

    fn new(owner: Owner, start: usize, len: usize) -> Self {
        Self { memory: Arc::new(Memory { owner, claims: Claims::default() }), addresses: start..start + len }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// The first byte, to hand to a driver.
    pub fn as_ptr(&self) -> *const u8 {
        std::ptr::with_exposed_provenance(self.addresses.start)
    }

    /// Whether [`write`](Self::write) is allowed.
    pub fn is_writable(&self) -> bool {
        matches!(self.memory.owner, Owner::Anonymous(_) | Owner::Device(_))
    }

    /// A view of `len` bytes from `offset`.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        require!(
            offset <= self.len() && len <= self.len() - offset,
            "{len} bytes at {offset} lie outside a host region of {}",
            self.len()
        );
        let start = self.addresses.start + offset;
        Ok(Self { memory: self.memory.clone(), addresses: start..start + len })
    }

    /// The offsets of the largest part whose address and length are multiples of `alignment`.
    pub(crate) fn aligned_interior(&self, alignment: usize) -> Range<usize> {
        let start = (self.addresses.start.next_multiple_of(alignment) - self.addresses.start).min(self.len());
        start..start + (self.len() - start) / alignment * alignment
    }

    /// Borrows the bytes. Fails while any of them is borrowed for writing.
    pub fn read(&self) -> Result<ReadGuard> {
        self.claim(Holder::Reader).map(ReadGuard)
    }

    /// Borrows the bytes for writing. Fails if they are read-only, or any of them is borrowed.
    pub fn write(&self) -> Result<WriteGuard> {
        require!(self.is_writable(), "this host region is read-only");
        self.claim(Holder::Writer).map(WriteGuard)
    }

    /// Reserves the bytes for work that writes them and then signals `fence`. Fails if any is borrowed.
    pub(crate) fn claim_for_device(&self, fence: Arc<dyn Fence>) -> Result<Claim> {
        self.claim(Holder::Device(fence))
    }

    /// Copies from a region of the same length.
    pub(crate) fn copy_from(&self, source: &Self) -> Result<()> {
        require!(self.len() == source.len(), "cannot copy {} bytes into {}", source.len(), self.len());
        self.write()?.copy_from_slice(&source.read()?);
        Ok(())
    }

    /// Takes the pages of a file mapping out of this process. Other memory is left alone.
    pub(crate) fn release_pages(&self) {
        if let Owner::File(mapping) = &self.memory.owner {
            os::release_pages(mapping, self.addresses.start - mapping.as_ptr().addr(), self.len());
        }
    }

    /// Says that a file mapping will be read in small pieces, in no order.
    pub(crate) fn expect_look_ups(&self) {
        if let Owner::File(mapping) = &self.memory.owner {
            os::expect_look_ups(mapping);
        }
    }

    /// Maps the pages of a file mapping in one call, which is cheaper than a fault for each. Returns
    /// false if one cannot be read, and so would kill the process when touched.
    pub(crate) fn populate(&self) -> bool {
        let Owner::File(mapping) = &self.memory.owner else { return true };
        os::populate(mapping, self.addresses.start - mapping.as_ptr().addr(), self.len())
    }

    fn claim(&self, holder: Holder) -> Result<Claim> {
        let id = self.memory.claims.take(self.addresses.clone(), holder)?;
        Ok(Claim { region: self.clone(), id })
    }
}

impl fmt::Debug for HostRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostRegion({:#x?})", self.addresses)
    }
}

/// Keeps others from a region's bytes until it is dropped.
pub(crate) struct Claim {
    region: HostRegion,
    id: ClaimId,
}

impl Claim {
    /// Only for a thread's claim.
    fn bytes(&self) -> &[u8] {
        // SAFETY: the region keeps the bytes alive, and the claim keeps other threads and devices from writing them.
        unsafe { slice::from_raw_parts(self.region.as_ptr(), self.region.len()) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.region.memory.claims.release(self.id);
    }
}

/// The bytes of a [`HostRegion`], borrowed for reading.
pub struct ReadGuard(Claim);

/// The bytes of a [`HostRegion`], borrowed for writing.
pub struct WriteGuard(Claim);

opaque_debug!(ReadGuard, WriteGuard);

impl Deref for ReadGuard {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Deref for WriteGuard {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for WriteGuard {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the region is writable and alive, and the claim on these bytes is exclusive.
        unsafe { slice::from_raw_parts_mut(self.0.region.as_ptr().cast_mut(), self.0.region.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn pages_that_a_file_has_lost_are_noticed() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 20).unwrap();
        let region = HostRegion::map_file(&file, 0, 1 << 20).unwrap();
        assert!(region.populate());
        file.set_len(1).unwrap();
        assert!(!region.populate(), "this needs Linux 5.14");
    }

    #[test]
    fn a_failed_allocation_is_an_error() {
        for bytes in [1 << 60, usize::MAX] {
            assert!(matches!(HostRegion::allocate(bytes, 4096), Err(Error::OutOfHostMemory { .. })));
        }
        assert!(matches!(HostRegion::allocate(1, 1 << 63), Err(Error::OutOfHostMemory { .. })));
    }

    #[test]
    fn regions_are_aligned_to_at_least_a_page() {
        for (asked, expected) in [(1, os::page_size()), (65536, 65536)] {
            let region = HostRegion::allocate(100, asked).unwrap();
            assert_eq!((region.as_ptr().addr() % expected, region.len()), (0, expected));
        }
    }

    #[test]
    fn a_writer_excludes_only_the_bytes_it_holds() {
        let region = HostRegion::allocate(4096, 1).unwrap();
        let mut writer = region.slice(10, 10).unwrap().write().unwrap();
        writer.fill(7);
        assert!(region.slice(19, 5).unwrap().read().is_err());
        assert!(region.slice(20, 5).unwrap().write().is_ok());
        drop(writer);
        let reader = region.read().unwrap();
        assert_eq!(reader[9..11], [0, 7]);
        assert!(region.read().is_ok() && region.write().is_err());
    }

    #[test]
    fn the_callers_bytes_are_used_in_place_and_never_written() {
        let bytes = vec![1u8; 100];
        let address = bytes.as_ptr();
        let region = HostRegion::from_bytes(bytes);
        assert_eq!(region.as_ptr(), address);
        assert!(region.write().is_err() && region.slice(99, 2).is_err());
    }
}
