//! Asks a physical device what it is and what it can do. The answers are plain data.
#![allow(unsafe_code)]

use std::{ffi::CStr, ops::RangeInclusive, sync::Arc};

use ash::{ext, khr, nv, vk};

use super::{
    hardware::{Class, Hardware, MatrixUnits},
    instance::Instance,
    kernel::STORAGE_BUFFERS,
    quirks::Traits,
    select::{DeviceInfo, DeviceType},
};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Physical {
    pub instance: Arc<Instance>,
    pub raw: vk::PhysicalDevice,
    pub info: DeviceInfo,
    /// What it offers, less what it is known to get wrong.
    pub hardware: Hardware,
    pub traits: Traits,
    pub limits: vk::PhysicalDeviceLimits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub max_allocation: usize,
    pub families: Vec<vk::QueueFamilyProperties>,
    pub compute_family: u32,
    /// The family of copy engines, if there is one.
    pub transfer_family: Option<u32>,
    pub timestamp_bits: u32,
    /// Differs between cards, drivers and driver versions.
    pub identity: String,
    pub extensions: Vec<vk::ExtensionProperties>,
}

/// Everything that is read through the chained queries.
#[derive(Default)]
struct Report {
    core11: vk::PhysicalDeviceVulkan11Properties<'static>,
    core12: vk::PhysicalDeviceVulkan12Properties<'static>,
    import: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT<'static>,
    sizes: vk::PhysicalDeviceSubgroupSizeControlProperties<'static>,
    dots: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    multiprocessors: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    has_core: vk::PhysicalDeviceFeatures,
    has_core12: vk::PhysicalDeviceVulkan12Features<'static>,
    has_sizes: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    has_dots: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    has_matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
}

pub(super) fn enumerate(instance: &Arc<Instance>) -> Result<Vec<Physical>> {
    // SAFETY: the instance is alive.
    let devices = unsafe { instance.raw.enumerate_physical_devices() };
    let reason = |code| format!("the driver lists no device ({code:?}); install your GPU's driver");
    let devices = devices.map_err(|code| Error::NoGpu { reason: reason(code) })?;
    Ok(devices.into_iter().enumerate().map(|(index, raw)| Physical::probe(instance, index, raw)).collect())
}

impl Physical {
    fn probe(instance: &Arc<Instance>, index: usize, raw: vk::PhysicalDevice) -> Self {
        // SAFETY: plain queries of a device that this instance listed.
        let (properties, memory, families, extensions) = unsafe {
            (
                instance.raw.get_physical_device_properties(raw),
                instance.raw.get_physical_device_memory_properties(raw),
                instance.raw.get_physical_device_queue_family_properties(raw),
                instance.raw.enumerate_device_extension_properties(raw).unwrap_or_default(),
            )
        };
        let modern = properties.api_version >= vk::API_VERSION_1_2;
        let report = if modern { Report::query(instance, raw, &extensions) } else { Report::default() };
        let family = |wanted, unwanted| {
            let suits = |it: &vk::QueueFamilyProperties| {
                it.queue_flags.contains(wanted) && !it.queue_flags.intersects(unwanted)
            };
            families.iter().position(suits).map(|family| family as u32)
        };
        use vk::QueueFlags as Queue;
        // A queue apart from graphics does not hold up the desktop.
        let compute_family = family(Queue::COMPUTE, Queue::GRAPHICS).or(family(Queue::COMPUTE, Queue::empty()));
        let video = Queue::VIDEO_DECODE_KHR | Queue::VIDEO_ENCODE_KHR | Queue::OPTICAL_FLOW_NV;
        let lacks = [
            (!modern, "Vulkan 1.2"),
            (compute_family.is_none(), "a compute queue"),
            (report.has_core.shader_storage_buffer_array_dynamic_indexing == 0, "arrays of storage buffers"),
            (properties.limits.max_per_stage_descriptor_storage_buffers < STORAGE_BUFFERS, "enough storage buffers"),
            // Earlier ones ignore a specialisation constant that sizes an array.
            (report.core12.driver_id == vk::DriverId::MOLTENVK && properties.driver_version < 10_300, "MoltenVK 1.3"),
        ];
        let text = |text: Result<&CStr, _>| text.unwrap_or_default().to_string_lossy().into_owned();
        let import_alignment = report.import.min_imported_host_pointer_alignment as usize;
        let info = DeviceInfo {
            index,
            name: text(properties.device_name_as_c_str()),
            device_type: device_type(properties.device_type),
            uuid: format_uuid(report.core11.device_uuid),
            driver: [report.core12.driver_name_as_c_str(), report.core12.driver_info_as_c_str()].map(text).join(" "),
            memory_bytes: memory.memory_heaps[main_heap(&memory)].size as usize,
            free_bytes: 0,
            import_alignment: Some(import_alignment).filter(|alignment| alignment.is_power_of_two()),
            selected: false,
            reason: String::new(),
            driver_id: report.core12.driver_id,
            lacks: lacks.into_iter().find(|(missing, _)| *missing).map(|(_, what)| what),
        };
        let compute_family = compute_family.unwrap_or(0);
        let offered = report.hardware(&properties, report.matrix_units(instance, raw));
        let traits = report.traits(&info.name, &offered);
        let hardware = Hardware { fast_half_sums: traits.has_fast_half_sums(), ..offered };
        let mut physical = Self {
            instance: instance.clone(),
            raw,
            identity: format!("{} {} {} {}", info.uuid, info.name, info.driver, properties.driver_version),
            hardware: hardware.without(traits.quirks().map(|quirk| quirk.feature)),
            traits,
            info,
            limits: properties.limits,
            memory,
            max_allocation: report.core11.max_memory_allocation_size as usize,
            compute_family,
            transfer_family: family(Queue::TRANSFER, Queue::COMPUTE | Queue::GRAPHICS | video),
            timestamp_bits: families.get(compute_family as usize).map_or(0, |family| family.timestamp_valid_bits),
            families,
            extensions,
        };
        physical.info.free_bytes = if modern { physical.budget().unwrap_or(physical.info.memory_bytes) } else { 0 };
        physical
    }

    pub fn offers(&self, extension: &CStr) -> bool {
        offers(&self.extensions, extension)
    }

    /// What is left of the device's own memory, where the driver says.
    pub fn budget(&self) -> Option<usize> {
        self.heap_budget(main_heap(&self.memory))
    }

    /// Whether it is an integrated GPU with no memory set aside for it. One that has some lists a second heap.
    pub fn heap_is_ram(&self) -> bool {
        self.info.device_type == DeviceType::Integrated && self.memory.memory_heap_count == 1
    }

    /// What is left of the heap that imports count against. Exceeding it can lose the device.
    pub fn host_budget(&self, held: usize) -> usize {
        let heaps = self.memory.memory_heaps_as_slice().iter().enumerate();
        let on_host = heaps.filter(|(_, heap)| !heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let heap = on_host.max_by_key(|(_, heap)| heap.size).map_or(main_heap(&self.memory), |(index, _)| index);
        let left =
            self.heap_budget(heap).unwrap_or((self.memory.memory_heaps[heap].size as usize).saturating_sub(held));
        left - left / 8
    }

    pub fn heap_budget(&self, heap: usize) -> Option<usize> {
        if !self.offers(ext::memory_budget::NAME) {
            return None;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device offers the extension of the chained structure.
        unsafe { self.instance.raw.get_physical_device_memory_properties2(self.raw, &mut properties) };
        // Some drivers report no budget at all, or more than the heap holds.
        let allowed = Some(budget.heap_budget[heap]).filter(|&allowed| allowed > 0)?;
        Some(allowed.min(self.memory.memory_heaps[heap].size).saturating_sub(budget.heap_usage[heap]) as usize)
    }
}

impl Report {
    fn query(instance: &Instance, raw: vk::PhysicalDevice, extensions: &[vk::ExtensionProperties]) -> Self {
        let mut it = Self::default();
        let mut properties =
            vk::PhysicalDeviceProperties2::default().push_next(&mut it.core11).push_next(&mut it.core12);
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut it.has_core12);
        if offers(extensions, ext::external_memory_host::NAME) {
            properties = properties.push_next(&mut it.import);
        }
        if offers(extensions, ext::subgroup_size_control::NAME) {
            properties = properties.push_next(&mut it.sizes);
            features = features.push_next(&mut it.has_sizes);
        }
        if offers(extensions, khr::shader_integer_dot_product::NAME) {
            properties = properties.push_next(&mut it.dots);
            features = features.push_next(&mut it.has_dots);
        }
        if offers(extensions, khr::cooperative_matrix::NAME) {
            features = features.push_next(&mut it.has_matrices);
        }
        if offers(extensions, nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut it.multiprocessors);
        }
        // SAFETY: the device has Vulkan 1.2, and offers the extension of each chained structure.
        unsafe {
            instance.raw.get_physical_device_properties2(raw, &mut properties);
            instance.raw.get_physical_device_features2(raw, &mut features);
        }
        it.has_core = features.features;
        it
    }

    fn pins_subgroups(&self) -> bool {
        self.sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
    }

    /// The subgroup sizes that a pipeline can count on, if shuffles work in them. One that asks for no
    /// size, and does not allow it to vary, gets the device's own.
    fn subgroup_sizes(&self) -> Option<RangeInclusive<u32>> {
        let (compute, own) = (vk::ShaderStageFlags::COMPUTE, self.core11.subgroup_size);
        let usable = self.has_sizes.subgroup_size_control != 0
            && self.has_sizes.compute_full_subgroups != 0
            && self.core11.subgroup_supported_stages.contains(compute)
            && self.core11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE);
        let sizes =
            if self.pins_subgroups() { self.sizes.min_subgroup_size..=self.sizes.max_subgroup_size } else { own..=own };
        usable.then_some(sizes)
    }

    /// The largest shape that multiplies f16 and sums in f32, and what else works at that shape.
    fn matrix_units(&self, instance: &Instance, raw: vk::PhysicalDevice) -> Option<MatrixUnits> {
        use vk::ComponentTypeKHR as Type;
        let needed =
            [self.has_matrices.cooperative_matrix, self.has_core12.shader_float16, self.has_core12.vulkan_memory_model];
        if needed.contains(&0) {
            return None;
        }
        let matrices = khr::cooperative_matrix::Instance::new(&instance.entry, &instance.raw);
        // SAFETY: the device offers the extension, or its feature would not have been read.
        let shapes = unsafe { matrices.get_physical_device_cooperative_matrix_properties(raw) }.ok()?;
        let multiplying = |factors: Type, sums: Type| {
            let suits = move |it: &&vk::CooperativeMatrixPropertiesKHR<'_>| {
                [it.a_type, it.b_type, it.c_type, it.result_type] == [factors, factors, sums, sums]
                    && it.scope == vk::ScopeKHR::SUBGROUP
                    && it.saturating_accumulation == 0
            };
            shapes.iter().filter(suits).map(|it| [it.m_size, it.n_size, it.k_size])
        };
        let usable =
            multiplying(Type::FLOAT16, Type::FLOAT32).filter(|it| it.iter().all(|size| [8, 16].contains(size)));
        let [m, n, k] = usable.max_by_key(|[m, n, k]| m * n * k)?;
        let of_bytes =
            multiplying(Type::SINT8, Type::SINT32).filter(|it| it[..2] == [m, n] && [8, 16, 32].contains(&it[2]));
        Some(MatrixUnits {
            m,
            n,
            k,
            half_sums: multiplying(Type::FLOAT16, Type::FLOAT16).any(|shape| shape == [m, n, k]),
            integer_k: of_bytes.map(|[_, _, k]| k).max().filter(|_| self.has_core12.shader_int8 != 0),
            attention: true,
        })
    }

    fn hardware(&self, properties: &vk::PhysicalDeviceProperties, matrices: Option<MatrixUnits>) -> Hardware {
        let driver = self.core12.driver_id;
        let class = match properties.vendor_id {
            _ if [vk::DriverId::MESA_LLVMPIPE, vk::DriverId::GOOGLE_SWIFTSHADER].contains(&driver) => Class::Software,
            0x1002 => Class::Amd,
            0x10de => Class::Nvidia,
            0x8086 => Class::Intel,
            _ => Class::Other,
        };
        // Intel's matrix units work at its smallest subgroup size.
        let wanted = match class {
            Class::Intel if matrices.is_some() => 1,
            Class::Intel => 16,
            _ => 32,
        };
        let subgroup = self.subgroup_sizes().map(|sizes| wanted.max(*sizes.start()).min(*sizes.end()));
        Hardware {
            class,
            subgroup,
            pins_subgroups: self.pins_subgroups(),
            max_workgroup: properties.limits.max_compute_work_group_invocations.min(
                match subgroup.filter(|_| self.pins_subgroups()) {
                    Some(size) => size.saturating_mul(self.sizes.max_compute_workgroup_subgroups),
                    None => u32::MAX,
                },
            ),
            shared_bytes: properties.limits.max_compute_shared_memory_size,
            integer_dot: self.has_dots.shader_integer_dot_product != 0,
            fast_integer_dot: self.dots.integer_dot_product4x8_bit_packed_signed_accelerated != 0,
            matrices: matrices.filter(|_| subgroup.is_some()),
            fast_half_sums: false,
            native_scales: true,
            tiles: true,
        }
    }

    fn traits(&self, name: &str, offered: &Hardware) -> Traits {
        Traits {
            name: name.to_owned(),
            class: offered.class,
            driver: self.core12.driver_id,
            // Unless halves have a mode of their own, asking for it would change singles too.
            preserves_subnormals: self.core12.shader_denorm_preserve_float16 != 0
                && self.core12.denorm_behavior_independence != vk::ShaderFloatControlsIndependence::NONE,
            subgroups_vary: !self.pins_subgroups() && self.sizes.min_subgroup_size != self.sizes.max_subgroup_size,
            matrices_fill_subgroups: offered.matrices.is_none_or(|units| offered.subgroup == Some(units.m)),
            fast_mixed_sign_dots: self.dots.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated != 0,
            warps_per_multiprocessor: Some(self.multiprocessors.shader_warps_per_sm).filter(|&warps| warps > 0),
        }
    }
}

fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

/// The largest heap of the device's own memory.
fn main_heap(memory: &vk::PhysicalDeviceMemoryProperties) -> usize {
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let largest = heaps.max_by_key(|(_, heap)| (heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), heap.size));
    largest.map_or(0, |(index, _)| index)
}

fn device_type(raw: vk::PhysicalDeviceType) -> DeviceType {
    match raw {
        vk::PhysicalDeviceType::DISCRETE_GPU => DeviceType::Discrete,
        vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceType::Integrated,
        vk::PhysicalDeviceType::CPU => DeviceType::Software,
        _ => DeviceType::Virtual,
    }
}

fn format_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
