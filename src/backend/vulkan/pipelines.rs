//! Compiles kernels into pipelines, once each. All share one layout.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ash::vk;
use parking_lot::Mutex;

use super::{
    device::Device,
    disk_cache::CacheFile,
    kernel::{INPUT_SLOTS, Kernel, MATRIX_SLOTS, OUTPUT_SLOTS},
};
use crate::{Error, Result, threads};

/// The least that Vulkan guarantees.
const PUSH_CONSTANT_BYTES: u32 = 128;

pub(super) struct Pipelines {
    pub device: Arc<Device>,
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    compiled: Mutex<HashMap<Kernel, vk::Pipeline>>,
    cache: vk::PipelineCache,
    file: Option<CacheFile>,
    unsaved: AtomicBool,
}

impl Pipelines {
    /// `file` keeps the driver's compiled code between runs.
    pub fn new(device: &Arc<Device>, file: Option<CacheFile>) -> Result<Arc<Self>> {
        let failed = device.failed("creating the pipeline layout");
        let counts = [MATRIX_SLOTS].into_iter().chain([1; (OUTPUT_SLOTS + INPUT_SLOTS) as usize]);
        let bindings = (0..).zip(counts).map(|(binding, count)| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_count(count)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        });
        let bindings: Vec<_> = bindings.collect();
        let constants =
            [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(PUSH_CONSTANT_BYTES)];
        let saved = file.as_ref().and_then(CacheFile::load).unwrap_or_default();

        let (set_layout, layout, compiled, cache, unsaved) = Default::default();
        let mut it = Self { device: device.clone(), set_layout, layout, compiled, cache, file, unsaved };
        // SAFETY: each description outlives its call, and the saved bytes are this driver's own, by
        // their checksum. Dropping `it` destroys what was created.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            it.set_layout = device.raw.create_descriptor_set_layout(&info, None).map_err(failed)?;
            let sets = [it.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&constants);
            it.layout = device.raw.create_pipeline_layout(&info, None).map_err(failed)?;
            let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
            it.cache = device.raw.create_pipeline_cache(&info, None).unwrap_or_default();
        }
        Ok(Arc::new(it))
    }

    /// Compiles, in parallel, those of `kernels` that are new.
    pub fn prepare<'a>(&self, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        let new: BTreeSet<_> = kernels.filter(|kernel| !self.compiled.lock().contains_key(kernel)).collect();
        threads::share_out(new, |kernel| self.get(kernel).map(drop)).into_iter().collect()
    }

    /// The pipeline lives as long as `self`.
    pub fn get(&self, kernel: &Kernel) -> Result<vk::Pipeline> {
        if let Some(&pipeline) = self.compiled.lock().get(kernel) {
            return Ok(pipeline);
        }
        let ours = self.compile(kernel)?;
        self.unsaved.store(true, Ordering::Relaxed);
        let kept = *self.compiled.lock().entry(kernel.clone()).or_insert(ours);
        if kept != ours {
            // SAFETY: another thread was first, and nobody has seen this one.
            unsafe { self.device.raw.destroy_pipeline(ours, None) };
        }
        Ok(kept)
    }

    fn compile(&self, kernel: &Kernel) -> Result<vk::Pipeline> {
        let _span = tracing::debug_span!("compile", %kernel).entered();
        let action = format!("compiling {kernel}");
        let (device, failed) = (&self.device.raw, self.device.failed(&action));
        let mut code = kernel.spirv().ok_or_else(|| Error::invalid_input(format!("there is no kernel {kernel}")))?;
        if self.device.physical.traits.preserves_subnormals {
            preserve_subnormal_halves(&mut code);
        }
        let values: Vec<u32> = kernel.constants.values().copied().collect();
        let entry =
            |(index, &id): (u32, _)| vk::SpecializationMapEntry { constant_id: id as u32, offset: 4 * index, size: 4 };
        let entries: Vec<_> = (0..).zip(kernel.constants.keys()).map(entry).collect();
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));

        // SAFETY: the build made this SPIR-V, and variants use only what the device offers.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = module.map_err(failed)?;
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        let mut pinned = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = kernel.subgroup() {
            pinned.required_subgroup_size = size;
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            if self.device.physical.hardware.pins_subgroups {
                stage = stage.push_next(&mut pinned);
            }
        }
        let mut info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        if self.device.statistics {
            use vk::PipelineCreateFlags as Flags;
            info = info.flags(Flags::CAPTURE_STATISTICS_KHR | Flags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR);
        }
        // SAFETY: `info` outlives the call, and a pipeline does not need its module afterwards.
        unsafe {
            let pipelines = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            pipelines.map(|pipelines| pipelines[0]).map_err(|(_, code)| failed(code))
        }
    }

    fn save(&self) {
        let Some(file) = &self.file else { return };
        if self.cache != vk::PipelineCache::null() && self.unsaved.load(Ordering::Relaxed) {
            // SAFETY: the cache is alive.
            let Ok(bytes) = (unsafe { self.device.raw.get_pipeline_cache_data(self.cache) }) else { return };
            if let Err(error) = file.store(&bytes) {
                tracing::debug!("the pipeline cache was not saved: {error}");
            }
        }
    }
}

/// Declares `DenormPreserve` for 16 bits. GLSL could say so only in a second build of every module.
fn preserve_subnormal_halves(spirv: &mut Vec<u32>) {
    const HEADER_WORDS: usize = 5;
    const OP_ENTRY_POINT: u32 = 15;
    const OP_EXECUTION_MODE: u32 = 16;
    const OP_CAPABILITY: u32 = 17;
    const MODE: u32 = 4459;
    const CAPABILITY: u32 = 4464;
    // An instruction's first word is its length, and then its opcode.
    let after = |at: usize| at + (spirv[at] >> 16) as usize;
    let mut entry_point = HEADER_WORDS;
    while spirv[entry_point] & 0xffff != OP_ENTRY_POINT {
        entry_point = after(entry_point);
    }
    let modes = after(entry_point);
    let function = spirv[entry_point + 2];
    spirv.splice(modes..modes, [4 << 16 | OP_EXECUTION_MODE, function, MODE, 16]);
    spirv.splice(HEADER_WORDS..HEADER_WORDS, [2 << 16 | OP_CAPABILITY, CAPABILITY]);
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        self.save();
        let device = &self.device.raw;
        // SAFETY: every program holds `self`, so no work uses these. Null handles are ignored.
        unsafe {
            self.compiled.get_mut().values().for_each(|&pipeline| device.destroy_pipeline(pipeline, None));
            device.destroy_pipeline_cache(self.cache, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
