//! Buffers: in the device's memory, in host memory of its own, or imported.
#![allow(unsafe_code)]

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use ash::{ext::external_memory_host, vk};
use gpu_allocator::{
    AllocationError, MemoryLocation,
    vulkan::{Allocation, AllocationCreateDesc, AllocationScheme},
};

use super::device::{BLOCK_BYTES, Device};
use crate::{
    Error, HostRegion, Result,
    backend::Buffer,
    error::require,
    units::{GIB, Size},
};

const HOST_POINTER: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// The handle inside each [`Buffer`] of this backend.
pub(super) struct DeviceBuffer {
    device: Arc<Device>,
    pub raw: vk::Buffer,
    pub size: usize,
    place: Place,
    memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Vram,
    Host,
    Imported,
}

enum Memory {
    Unbound,
    Allocated(Allocation),
    Imported { raw: vk::DeviceMemory, _region: HostRegion },
}

impl Device {
    /// No more than 1 GiB, since one driver cuts the size of an import to 32 bits, and kernels
    /// count bytes in 32 bits.
    pub fn max_buffer(&self) -> usize {
        self.physical.max_allocation.min(GIB)
    }

    /// The Vulkan buffer behind `buffer`, which must be this device's.
    pub fn resolve<'a>(&self, buffer: &'a Buffer) -> Result<&'a DeviceBuffer> {
        let ours = buffer.handle::<DeviceBuffer>().filter(|it| std::ptr::eq(&*it.device, self));
        ours.ok_or_else(|| Error::invalid_input(format!("{buffer:?} does not belong to {}", self.name)))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let (buffer, _) = self.allocate_in(Place::Vram, bytes)?;
        Ok(Buffer::on_device(buffer, bytes))
    }

    pub fn allocate_host(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let (buffer, mapped) = self.allocate_in(Place::Host, bytes)?;
        let mapped = mapped.ok_or_else(|| self.failed("mapping memory")(vk::Result::ERROR_MEMORY_MAP_FAILED))?;
        // SAFETY: the buffer owns at least `bytes` of coherent, mapped memory, and this is the only
        // pointer to it that is handed out.
        let region = unsafe { HostRegion::from_device(buffer.clone(), mapped, bytes) };
        Ok(Buffer::on_host(buffer, region))
    }

    fn allocate_in(self: &Arc<Self>, place: Place, bytes: usize) -> Result<(Arc<DeviceBuffer>, Option<*mut u8>)> {
        let action = format!("allocating {}", Size(bytes));
        if bytes > self.max_buffer() {
            return Err(Error::out_of_device_memory(&self.name, action));
        }
        // Kernels load 16 bytes at a time.
        let (mut buffer, requirements) = self.create_buffer(bytes.max(1).next_multiple_of(16), place)?;
        // `CpuToGpu` would prefer mappable VRAM, which is scarce, and slow for the host to read.
        let location = if place == Place::Vram { MemoryLocation::GpuOnly } else { MemoryLocation::GpuToCpu };
        let allocation_scheme = match bytes {
            small if small < BLOCK_BYTES / 16 => AllocationScheme::GpuAllocatorManaged,
            _ => AllocationScheme::DedicatedBuffer(buffer.raw),
        };
        let wanted = AllocationCreateDesc { name: "", requirements, location, linear: true, allocation_scheme };
        let allocation = self.allocator.lock().allocate(&wanted).map_err(|error| match error {
            AllocationError::OutOfMemory => Error::out_of_device_memory(&self.name, &action),
            error => Error::driver(&self.name, &action, error),
        })?;
        // SAFETY: the allocation was made for this buffer's requirements, and lives as long as it.
        let bound = unsafe { self.raw.bind_buffer_memory(buffer.raw, allocation.memory(), allocation.offset()) };
        let mapped = allocation.mapped_ptr().map(|start| start.as_ptr().cast());
        buffer.memory = Memory::Allocated(allocation);
        bound.map_err(self.failed(&action))?;
        Ok((Arc::new(buffer), mapped))
    }

    pub fn import(self: &Arc<Self>, region: &HostRegion) -> Result<Buffer> {
        let refused = |reason: String| Error::import_refused(&self.name, reason);
        let alignment = self.physical.info.import_alignment;
        let alignment = alignment.ok_or_else(|| refused("it lacks VK_EXT_external_memory_host".into()))?;
        let (start, len) = (region.as_ptr().cast_mut().cast(), region.len());
        require!(
            (region.as_ptr().addr() | len).is_multiple_of(alignment) && (1..=self.max_buffer()).contains(&len),
            "an import into {} must be aligned to {alignment} bytes, and at most {}",
            self.name,
            Size(self.max_buffer())
        );
        let driver_refused = |code| refused(format!("the driver answered {code:?}"));

        let (mut buffer, requirements) =
            self.create_buffer(len, Place::Imported).map_err(|error| refused(error.to_string()))?;
        let mut pointer = vk::MemoryHostPointerPropertiesEXT::default();
        let functions = external_memory_host::Device::new(&self.physical.instance.raw, &self.raw);
        // SAFETY: the extension is enabled, and `start` is aligned, live host memory.
        unsafe {
            (functions.fp().get_memory_host_pointer_properties_ext)(
                self.raw.handle(),
                HOST_POINTER,
                start,
                &mut pointer,
            )
        }
        .result()
        .map_err(driver_refused)?;
        let memory_type = self.coherent_type(pointer.memory_type_bits & requirements.memory_type_bits);
        let memory_type = memory_type.filter(|_| requirements.size <= len as u64);
        let memory_type = memory_type.ok_or_else(|| refused("no coherent memory type fits it".into()))?;

        let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_POINTER).host_pointer(start);
        let info = vk::MemoryAllocateInfo::default().allocation_size(len as u64).memory_type_index(memory_type);
        // SAFETY: the range is aligned and mapped, and the buffer keeps it so. Read-only regions are
        // never written: `Transfer` and `Bindings` check that.
        let raw = unsafe { self.raw.allocate_memory(&info.push_next(&mut import), None) }.map_err(driver_refused)?;
        buffer.memory = Memory::Imported { raw, _region: region.clone() };
        // SAFETY: the memory has the size and a type that the buffer requires.
        unsafe { self.raw.bind_buffer_memory(buffer.raw, raw, 0) }.map_err(driver_refused)?;
        Ok(Buffer::on_host(Arc::new(buffer), region.clone()))
    }

    fn coherent_type(&self, allowed: u32) -> Option<u32> {
        use vk::MemoryPropertyFlags as Flags;
        let types = (0..).zip(self.physical.memory.memory_types_as_slice());
        let usable = types.filter(|(index, it)| {
            allowed >> index & 1 == 1
                && it.property_flags.contains(Flags::HOST_COHERENT)
                && !it.property_flags.contains(Flags::DEVICE_COHERENT_AMD)
        });
        usable.min_by_key(|(_, it)| !it.property_flags.contains(Flags::HOST_CACHED)).map(|(index, _)| index)
    }

    fn create_buffer(self: &Arc<Self>, size: usize, place: Place) -> Result<(DeviceBuffer, vk::MemoryRequirements)> {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let mut info = vk::BufferCreateInfo::default().size(size as u64).usage(usage);
        // Concurrent sharing, so that the copy engine's writes need no transfer of ownership.
        let families = self.physical.transfer_family.map(|transfer| [self.physical.compute_family, transfer]);
        if let Some(families) = &families {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(families);
        }
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_POINTER);
        if place == Place::Imported {
            info = info.push_next(&mut external);
        }
        // SAFETY: the size is above zero and within the limits, and `info` outlives the call.
        let raw = unsafe { self.raw.create_buffer(&info, None) }.map_err(self.failed("creating a buffer"))?;
        // SAFETY: the buffer was just created.
        let requirements = unsafe { self.raw.get_buffer_memory_requirements(raw) };
        self.held(place).fetch_add(size, Ordering::Relaxed);
        Ok((DeviceBuffer { device: self.clone(), raw, size, place, memory: Memory::Unbound }, requirements))
    }

    fn held(&self, place: Place) -> &AtomicUsize {
        if place == Place::Vram { &self.held_in_vram } else { &self.held_on_host }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.device.held(self.place).fetch_sub(self.size, Ordering::Relaxed);
        // SAFETY: work in flight holds its buffers, so none uses this one.
        unsafe { self.device.raw.destroy_buffer(self.raw, None) };
        match std::mem::replace(&mut self.memory, Memory::Unbound) {
            Memory::Unbound => {}
            Memory::Allocated(allocation) => drop(self.device.allocator.lock().free(allocation)),
            // SAFETY: its only buffer is gone. The host region is released after this.
            Memory::Imported { raw, _region } => unsafe { self.device.raw.free_memory(raw, None) },
        }
    }
}
