//! Memory as a device sees it.

use std::{any::Any, fmt, sync::Arc};

use crate::{Error, HostRegion, Result, error::require};

/// A range of bytes that one device can use. Clones and slices share the memory and keep it alive.
#[derive(Clone)]
pub struct Buffer {
    handle: Arc<dyn Any + Send + Sync>,
    offset: usize,
    len: usize,
    host: Option<HostRegion>,
}

struct Unpinned;

impl Buffer {
    /// For backends: `len` bytes that `handle` owns, and that the host cannot reach.
    pub fn on_device(handle: Arc<dyn Any + Send + Sync>, len: usize) -> Self {
        Self { handle, offset: 0, len, host: None }
    }

    /// For backends: host memory that the device reaches through `handle`.
    pub fn on_host(handle: Arc<dyn Any + Send + Sync>, region: HostRegion) -> Self {
        Self { handle, offset: 0, len: region.len(), host: Some(region) }
    }

    /// Host memory that no GPU has imported. The CPU can use it as it is.
    pub(crate) fn unpinned(region: HostRegion) -> Self {
        Self::on_host(Arc::new(Unpinned), region)
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.handle::<Unpinned>().is_none()
    }

    /// For backends: the handle, if it is of their type.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.handle.downcast_ref()
    }

    /// Where this range starts in the handle's memory.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The same bytes as the host sees them. Fails for a device's own memory.
    pub fn host(&self) -> Result<&HostRegion> {
        self.host.as_ref().ok_or_else(|| Error::invalid_input("the host cannot reach this buffer"))
    }

    /// A view of `len` bytes from `offset`.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        require!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at {offset} lie outside a buffer of {}",
            self.len
        );
        let host = self.host.as_ref().map(|region| region.slice(offset, len)).transpose()?;
        Ok(Self { handle: self.handle.clone(), offset: self.offset + offset, len, host })
    }

    /// Whether both are ranges of one allocation or import.
    pub(crate) fn shares_handle_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.handle, &other.handle)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.shares_handle_with(other)
            && self.offset < other.offset + other.len
            && other.offset < self.offset + self.len
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.host.as_ref().is_none_or(HostRegion::is_writable)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {})", self.len, self.offset)
    }
}

/// A copy between two buffers of one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The source.
    pub from: Buffer,
    /// The destination.
    pub to: Buffer,
}

impl Transfer {
    /// A copy of all of `from` to the start of `to`.
    pub fn new(from: Buffer, to: &Buffer) -> Result<Self> {
        let transfer = Self { to: to.slice(0, from.len)?, from };
        transfer.check().map(|()| transfer)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { from, to } = self;
        require!(
            from.len == to.len && from.len > 0 && to.is_writable() && !from.overlaps(to),
            "a copy needs separate ranges of one length, the second writable, not {from:?} and {to:?}"
        );
        Ok(())
    }
}
