//! The Vulkan backend.
//!
//! A graph is fused (`fuse`), given scratch (`scratch`), turned into dispatches (`lower`) of the
//! chosen kernels (`variants`, `tune`), given barriers (`schedule`) and recorded (`program`). No family of
//! kernels is used before it has given right results on the device (`trust`).

mod batch;
mod candidates;
mod ceilings;
mod commands;
mod descriptors;
mod device;
mod disk_cache;
mod facts;
mod fence;
mod fuse;
mod hardware;
mod instance;
mod kernel;
mod lower;
mod memory;
mod physical;
mod pipelines;
mod probe;
pub(crate) mod profile;
mod program;
mod quirks;
mod schedule;
mod scratch;
mod select;
mod self_check;
mod semaphore;
pub(crate) mod statistics;
mod steps;
mod survey;
#[cfg(test)]
mod tests;
mod timeline;
mod transfer;
mod trust;
mod tune;
mod tuning;
mod variants;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

pub use instance::Validation;
pub use select::{DeviceInfo, DeviceType};
pub use tune::{Timing, Trial};

use self::{
    batch::VulkanBatchProgram,
    device::Device,
    disk_cache::CacheFile,
    hardware::{Feature, Hardware},
    instance::Instance,
    lower::Lowered,
    physical::Physical,
    pipelines::Pipelines,
    profile::{KernelTime, Profiler},
    program::{Recording, VulkanProgram},
    schedule::{Command, Pace},
    select::Setting,
    timeline::VulkanTimeline,
    transfer::Copier,
    trust::Trust,
    tuning::Tuning,
    variants::{Problem, Variant},
};
pub use super::conformance::{Check, CheckOptions};
use super::{
    Backend, BatchProgram, Bindings, Buffer, CacheType, Capabilities, OneSequence, Pending, Pools, Program, Timeline,
    Transfer, check::Fixture,
};
use crate::{
    Error, HostRegion, Result,
    error::require,
    graph::{Graph, Op},
    host::os,
    threads,
    units::MIB,
};

/// Which Vulkan devices to open, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VulkanOptions {
    /// A comma-separated list of indices, UUIDs or parts of names. Without it,
    /// `VKINFER_VISIBLE_DEVICES` decides, then `GGML_VK_VISIBLE_DEVICES`, and then the kind of device.
    pub devices: Option<String>,
    /// Runs under the validation layer, and collects its messages here.
    pub validation: Option<Validation>,
    /// Where compiled pipelines, tuned kernels and verdicts on the driver are kept: `VKINFER_CACHE`, or else
    /// `vkinfer` in the user's cache folder. With `None` no file is touched.
    pub cache_folder: Option<PathBuf>,
    /// Which kernels may be used.
    pub kernels: Kernels,
    /// Keeps what the driver says about each pipeline, for [`VulkanBackend::kernel_statistics`].
    pub(crate) statistics: bool,
}

/// Which kernels a device may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// The fastest that give right results on it.
    #[default]
    Auto,
    /// Only those without matrix units, integer dot products or subgroup operations.
    Safe,
}

impl Default for VulkanOptions {
    fn default() -> Self {
        Self {
            devices: None,
            validation: None,
            cache_folder: disk_cache::default_folder(),
            kernels: Kernels::Auto,
            statistics: false,
        }
    }
}

/// Lists every device, and says which `options` would select.
pub fn devices(options: &VulkanOptions) -> Result<Vec<DeviceInfo>> {
    Ok(discover(options)?.0.into_iter().map(|physical| physical.info).collect())
}

/// Opens the selected devices, in the order of use. [`Error::NoGpu`] if there is none.
pub fn open(options: &VulkanOptions) -> Result<Vec<Arc<VulkanBackend>>> {
    let _span = tracing::info_span!("open devices").entered();
    let (all, selected) = discover(options)?;
    if selected.is_empty() {
        let reason = match (Setting::resolve(options.devices.as_deref()), all.first()) {
            (Some(setting), _) => format!("{} selects none", setting.name()),
            (None, Some(first)) => format!("{} {}; update its driver", first.info.name, first.info.reason),
            (None, None) => "the driver lists no device; install your GPU's driver".to_owned(),
        };
        return Err(Error::NoGpu { reason });
    }
    if selected.iter().any(|&index| all[index].info.device_type == DeviceType::Software) {
        tracing::warn!("using a software Vulkan device, which runs on the processor and is far slower than a GPU");
    }
    threads::each(selected, |index| VulkanBackend::open(all[index].clone(), options).map(Arc::new))
}

fn discover(options: &VulkanOptions) -> Result<(Vec<Physical>, Vec<usize>)> {
    let mut all = physical::enumerate(&Instance::new(options.validation.as_ref())?)?;
    let mut infos: Vec<_> = all.iter().map(|physical| physical.info.clone()).collect();
    let setting = Setting::resolve(options.devices.as_deref()).filter(|_| !infos.is_empty());
    let selected = select::select(&mut infos, setting.as_ref())?;
    all.iter_mut().zip(infos).for_each(|(physical, info)| physical.info = info);
    Ok((all, selected))
}

/// One Vulkan device.
pub struct VulkanBackend {
    device: Arc<Device>,
    capabilities: Capabilities,
    pipelines: Arc<Pipelines>,
    copier: Copier,
    tuning: Tuning,
    trust: Trust,
    pace: Arc<Pace>,
    profiler: Profiler,
}

impl VulkanBackend {
    fn open(mut physical: Physical, options: &VulkanOptions) -> Result<Self> {
        let _span = tracing::info_span!("create device", index = physical.info.index).entered();
        if options.kernels == Kernels::Safe {
            physical.hardware = physical.hardware.without(Feature::OPTIONAL);
        }
        let trust = Trust::load(&physical, options.cache_folder.as_deref());
        let file = |kind| Some(CacheFile::new(options.cache_folder.as_ref()?, &physical.identity, kind));
        // A pipeline from the cache may come without its statistics.
        let (pipelines, tuning) = (file("pipelines").filter(|_| !options.statistics), file("tuning"));
        let device = Device::open(physical, options.statistics)?;
        let Physical { info, limits, .. } = &device.physical;
        let capabilities = Capabilities {
            name: device.name.clone(),
            unified_memory: info.device_type == DeviceType::Integrated,
            own_heap: info.device_type == DeviceType::Integrated,
            max_buffer: device.max_buffer(),
            max_binding: device.max_buffer().min(limits.max_storage_buffer_range as usize / 16 * 16),
            import_alignment: info.import_alignment,
            allocator_slack: device::BLOCK_BYTES,
            efficient_batch: device.physical.hardware.efficient_batch(),
        };
        let (copier, pace, profiler) = Default::default();
        let pipelines = Pipelines::new(&device, pipelines)?;
        let it = Self { device, capabilities, pipelines, copier, tuning: Tuning::load(tuning), trust, pace, profiler };
        for avoided in it.avoided_features() {
            tracing::info!("{} runs without {avoided}", it.device.name);
        }
        Ok(it)
    }

    /// What the device is, as of when it was opened.
    pub fn info(&self) -> &DeviceInfo {
        &self.device.physical.info
    }

    /// One line on the features that decide which kernels it gets, for a bug report.
    pub(crate) fn features(&self) -> String {
        self.device.physical.hardware.to_string()
    }

    /// Times each kernel of the programs that are compiled from now on. They run a little slower.
    pub(crate) fn start_profile(&self) -> Result<()> {
        require!(self.device.physical.timestamp_bits > 0, "{} has no timestamps to profile with", self.device.name);
        self.profiler.start();
        Ok(())
    }

    /// The kernels' times since the last call, longest first.
    pub(crate) fn take_profile(&self) -> Vec<KernelTime> {
        self.profiler.take()
    }

    fn choose(&self, problem: Problem) -> Variant {
        self.tuning.choose(problem, &self.trust.hardware().candidates(problem))
    }

    /// Compiles a case with the caller's choice of kernels, tried or not.
    fn compile_with(
        &self,
        fixture: &Fixture<'_>,
        hardware: Hardware,
        choose: &mut dyn FnMut(Problem) -> Variant,
    ) -> Result<Box<dyn BatchProgram>> {
        let Fixture { case, bindings, pools, .. } = fixture;
        let lower = || lower::lower(&case.graph, bindings, pools.as_ref(), hardware, choose);
        match pools {
            Some(pools) => self.record_batched(&case.graph, bindings, pools, lower),
            None => Ok(Box::new(OneSequence(self.record(&case.graph, bindings, lower)?))),
        }
    }

    fn record(
        &self,
        graph: &Graph,
        bindings: &Bindings,
        lower: impl FnOnce() -> Result<Lowered>,
    ) -> Result<Box<dyn Program>> {
        let _span = tracing::debug_span!("record", tokens = bindings.tokens).entered();
        let limits = bindings.check(graph, &self.capabilities, self.scratch_bytes(graph, bindings.tokens))?;
        let mut lowered = lower()?;
        let mut step = None;
        if !graph.is_by_row() {
            let header = self.send_first(&lowered.header, &bindings.scratch, &mut lowered.commands)?;
            step = Some(header.slice(lowered.step.start, lowered.step.len())?);
        }
        Ok(Box::new(VulkanProgram { recording: Recording::new(self, lowered.commands)?, step, limits }))
    }

    fn record_batched(
        &self,
        graph: &Graph,
        bindings: &Bindings,
        pools: &Pools,
        lower: impl FnOnce() -> Result<Lowered>,
    ) -> Result<Box<dyn BatchProgram>> {
        let _span = tracing::debug_span!("record", tokens = bindings.tokens).entered();
        let limits = pools.check(graph, bindings, &self.capabilities, self.scratch_bytes(graph, bindings.tokens))?;
        let Lowered { mut commands, header: tables, .. } = lower()?;
        self.send_first(&tables, &bindings.scratch, &mut commands)?;
        let workspace = pools.used_workspace(bindings)?;
        let header = self.send_first(&vec![0; workspace.len()], &workspace, &mut commands)?;
        Ok(Box::new(VulkanBatchProgram { recording: Recording::new(self, commands)?, header, limits }))
    }

    /// Starts `commands` with a copy of `bytes` to the device, since kernels should not read them across a bus.
    /// Returns where the host can change them between runs.
    fn send_first(&self, bytes: &[u8], to: &Buffer, commands: &mut Vec<Command>) -> Result<HostRegion> {
        let staging = self.allocate_host(bytes.len())?;
        let region = staging.host()?.clone();
        region.write()?.copy_from_slice(bytes);
        commands.insert(0, Command::Copy(Transfer::new(staging, to)?));
        Ok(region)
    }
}

impl Backend for VulkanBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn supports_op(&self, op: &Op) -> bool {
        !matches!(op, Op::EmbedNgrams { .. })
    }

    fn supports_cache(&self, _: CacheType) -> bool {
        true
    }

    /// Keeps a reserve for the driver's own needs, and a larger one where it gives no budget.
    fn free_memory(&self) -> usize {
        let Device { physical, held_in_vram, .. } = &*self.device;
        let total = physical.info.memory_bytes;
        let free = match physical.budget() {
            Some(budget) => budget.saturating_sub((total / 32).min(256 * MIB)),
            None => (total - total / 8).saturating_sub(held_in_vram.load(Relaxed)),
        };
        // Such a heap is the RAM that other programs use too, whatever the driver says of it.
        if physical.heap_is_ram() { free.min(os::available_memory() / 8 * 7) } else { free }
    }

    fn free_host_memory(&self) -> usize {
        self.device.physical.host_budget(self.device.held_on_host.load(Relaxed))
    }

    fn measure_speed(&self) -> Option<f64> {
        self.read_speed().ok()
    }

    fn remember(&self, key: &str, value: f64) -> Result<()> {
        self.tuning.remember(key, value)
    }

    fn recall(&self, key: &str) -> Option<f64> {
        self.tuning.recall(key)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.device.allocate(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        self.device.allocate_host(bytes)
    }

    fn import(&self, region: &HostRegion) -> Result<Buffer> {
        self.device.import(region)
    }

    fn copy(&self, transfers: &[Transfer]) -> Result<Box<dyn Pending>> {
        self.copier.start(&self.device, transfers)
    }

    fn scratch_bytes(&self, graph: &Graph, tokens: usize) -> usize {
        scratch::bytes_for_up_to(graph, tokens)
    }

    fn compile(&self, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>> {
        self.record(graph, bindings, || self.lower_onto_trusted_kernels(graph, bindings, None))
    }

    fn supports_batches(&self) -> bool {
        true
    }

    fn compile_batched(&self, graph: &Graph, bindings: &Bindings, pools: &Pools) -> Result<Box<dyn BatchProgram>> {
        self.record_batched(graph, bindings, pools, || self.lower_onto_trusted_kernels(graph, bindings, Some(pools)))
    }

    fn new_timeline(&self) -> Result<Option<Box<dyn Timeline>>> {
        Ok(Some(Box::new(VulkanTimeline::new(&self.device)?)))
    }
}

impl std::fmt::Debug for VulkanBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.device.name)
    }
}
