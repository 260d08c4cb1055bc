//! A logical device: its queues and its allocator. Every other Vulkan object holds one.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    sync::{Arc, atomic::AtomicUsize},
};

use ash::{ext, khr, vk};
use gpu_allocator::{
    AllocationSizes,
    vulkan::{Allocator, AllocatorCreateDesc},
};
use parking_lot::Mutex;

use super::physical::Physical;
use crate::{Error, Result, units::MIB};

/// Small buffers share blocks of this size, the least that the allocator takes. Others get their own.
pub(super) const BLOCK_BYTES: usize = 4 * MIB;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Queue {
    Compute,
    /// The copy engine, or else a second compute queue, or else the only one.
    Transfer,
}

pub(super) struct Device {
    pub raw: ash::Device,
    pub physical: Physical,
    /// What messages call it.
    pub name: String,
    pub allocator: ManuallyDrop<Mutex<Allocator>>,
    /// The bytes of its buffers, for drivers that give no budget.
    pub held_in_vram: AtomicUsize,
    pub held_on_host: AtomicUsize,
    /// Whether pipelines keep the driver's statistics.
    pub statistics: bool,
    /// See [`Timeline::turn`](crate::backend::Timeline::turn).
    pub turn: Arc<Mutex<()>>,
    compute: Mutex<vk::Queue>,
    transfer: Option<Mutex<vk::Queue>>,
}

impl Device {
    pub fn open(physical: Physical, statistics: bool) -> Result<Arc<Self>> {
        let name = format!("GPU {} ({})", physical.info.index, physical.info.name);
        let statistics = statistics && physical.offers(khr::pipeline_executable_properties::NAME);
        let raw = create(&physical, statistics).map_err(|code| failure(&name, "starting", code))?;
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: physical.instance.raw.clone(),
            device: raw.clone(),
            physical_device: physical.raw,
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: AllocationSizes::new(BLOCK_BYTES as u64, BLOCK_BYTES as u64),
        });
        let allocator = allocator.map_err(|error| {
            // SAFETY: nothing has been made with the device.
            unsafe { raw.destroy_device(None) };
            Error::driver(&name, "starting", error)
        })?;
        // SAFETY: `create` asked for these queues.
        let queue = |family: u32, index: u32| Mutex::new(unsafe { raw.get_device_queue(family, index) });
        let compute = queue(physical.compute_family, 0);
        let transfer = match physical.transfer_family {
            Some(family) => Some(queue(family, 0)),
            None => (compute_queues(&physical) > 1).then(|| queue(physical.compute_family, 1)),
        };
        Ok(Arc::new(Self {
            raw,
            physical,
            name,
            allocator: ManuallyDrop::new(Mutex::new(allocator)),
            held_in_vram: AtomicUsize::new(0),
            held_on_host: AtomicUsize::new(0),
            statistics,
            turn: Arc::default(),
            compute,
            transfer,
        }))
    }

    pub fn has_two_queues(&self) -> bool {
        self.transfer.is_some()
    }

    pub fn queue(&self, queue: Queue) -> &Mutex<vk::Queue> {
        self.transfer.as_ref().filter(|_| queue == Queue::Transfer).unwrap_or(&self.compute)
    }

    pub fn family(&self, queue: Queue) -> u32 {
        self.physical.transfer_family.filter(|_| queue == Queue::Transfer).unwrap_or(self.physical.compute_family)
    }

    /// For `map_err`: turns a Vulkan result into an error that names this device.
    pub fn failed<'a>(&'a self, action: &'a str) -> impl Fn(vk::Result) -> Error + Copy + 'a {
        move |code| failure(&self.name, action, code)
    }
}

fn failure(device: &str, action: &str, code: vk::Result) -> Error {
    let (device, action) = (device.to_owned(), action.to_owned());
    match code {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            Error::OutOfDeviceMemory { device, action }
        }
        vk::Result::ERROR_DEVICE_LOST => Error::DeviceLost { device, action },
        code => Error::Driver { device, action, reason: format!("{code:?}") },
    }
}

/// RADV offers no copy engine by default. A second queue still lets copies overlap kernels.
fn compute_queues(physical: &Physical) -> usize {
    let offered = physical.families.get(physical.compute_family as usize).map_or(1, |family| family.queue_count);
    if physical.transfer_family.is_none() && offered > 1 { 2 } else { 1 }
}

fn create(physical: &Physical, statistics: bool) -> ash::prelude::VkResult<ash::Device> {
    let hardware = &physical.hardware;
    let matrices = hardware.matrices.is_some();
    let priorities = vec![1.0; compute_queues(physical)];
    let queues_of = |family: u32, count: usize| {
        vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&priorities[..count])
    };
    let mut queues = vec![queues_of(physical.compute_family, priorities.len())];
    queues.extend(physical.transfer_family.map(|family| queues_of(family, 1)));

    let core = vk::PhysicalDeviceFeatures::default().shader_storage_buffer_array_dynamic_indexing(true);
    let mut core12 = vk::PhysicalDeviceVulkan12Features::default()
        .timeline_semaphore(true)
        .shader_float16(matrices)
        .shader_int8(hardware.matrices.is_some_and(|units| units.integer_k.is_some()))
        .vulkan_memory_model(matrices);
    let mut sizes = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
        .subgroup_size_control(true)
        .compute_full_subgroups(true);
    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
    let mut cooperative = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
    let mut executables =
        vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);

    let mut info =
        vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&core).push_next(&mut core12);
    let mut extensions = vec![ext::external_memory_host::NAME, ext::memory_budget::NAME, khr::portability_subset::NAME];
    extensions.retain(|extension| physical.offers(extension));
    let optional: [(bool, _, &mut dyn vk::ExtendsDeviceCreateInfo); 4] = [
        (hardware.subgroup.is_some(), ext::subgroup_size_control::NAME, &mut sizes),
        (hardware.integer_dot, khr::shader_integer_dot_product::NAME, &mut dots),
        (matrices, khr::cooperative_matrix::NAME, &mut cooperative),
        (statistics, khr::pipeline_executable_properties::NAME, &mut executables),
    ];
    for (_, extension, features) in optional.into_iter().filter(|(wanted, ..)| *wanted) {
        extensions.push(extension);
        info = info.push_next(features);
    }
    let extensions: Vec<_> = extensions.into_iter().map(|extension| extension.as_ptr()).collect();
    // SAFETY: the device reported each extension and feature, and all pointers outlive the call.
    unsafe { physical.instance.raw.create_device(physical.raw, &info.enabled_extension_names(&extensions), None) }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every object holds this device and waits for its own work, so nothing is left but
        // the allocator's spare blocks. The allocator is not used again.
        unsafe {
            ManuallyDrop::drop(&mut self.allocator);
            self.raw.destroy_device(None);
        }
    }
}
