//! The flags that choose a model and its devices, and the loading that they describe.

use std::{num::NonZeroUsize, path::Path, sync::Arc};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use vkinfer::{
    DType, Devices, Error, HostCompute, LoadMode, LoadOptions, Model, ModelFile, PinMode, Plan, Source, SplitMode,
    backend::vulkan::{self, Kernels, VulkanBackend, VulkanOptions},
    internal::Size,
};

use crate::{kv_cache::CacheArgs, llama_cpp, model_name::ModelName, rope::RopeArgs, terminal};

/// More layers than any model may have.
pub const ALL_LAYERS: usize = 9999;

pub type Gpus = Vec<Arc<VulkanBackend>>;

#[derive(clap::Args, Clone)]
pub struct DeviceArgs {
    /// Indices, UUIDs, parts of names, or Vulkan0 and so on, in order [default: VKINFER_VISIBLE_DEVICES, else
    /// GGML_VK_VISIBLE_DEVICES, else the discrete cards]
    #[arg(long, value_name = "LIST", help_heading = "Devices")]
    pub device: Option<String>,
    /// With safe, use no matrix units, integer dot products or subgroup operations
    #[arg(long, value_name = "WHICH", default_value = "auto", help_heading = "Devices")]
    pub kernels: KernelsName,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum KernelsName {
    Auto,
    Safe,
}

impl DeviceArgs {
    pub fn options(&self) -> VulkanOptions {
        let mut options = VulkanOptions::default();
        options.devices = self.device.clone();
        options.kernels = match self.kernels {
            KernelsName::Auto => Kernels::Auto,
            KernelsName::Safe => Kernels::Safe,
        };
        options
    }
}

#[derive(clap::Args)]
pub struct FormatArgs {
    /// Of the weight formats only these, such as Q4_K,Q8_0 [default: all]
    #[arg(long = "type", value_delimiter = ',', value_name = "TYPES", value_parser = dtype)]
    pub dtypes: Option<Vec<DType>>,
}

fn dtype(name: &str) -> Result<DType, String> {
    let found = DType::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name.trim()));
    found.copied().ok_or_else(|| format!("choose from {:?}", DType::ALL))
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BackendName {
    Vulkan,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    Auto,
    Mmap,
    #[value(alias = "none")]
    Stream,
    #[value(alias = "dio")]
    Direct,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SplitName {
    None,
    Layer,
    #[value(alias = "row")]
    Tensor,
}

#[derive(Clone, Copy, ValueEnum)]
enum PinName {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
enum ComputeName {
    Auto,
    Gpu,
    Cpu,
}

#[derive(clap::Args, Clone)]
pub struct ModelArgs {
    #[command(flatten)]
    pub name: ModelName,
    #[command(flatten)]
    pub devices: DeviceArgs,
    /// [default: vulkan, or cpu with a warning if there is no GPU]
    #[arg(long, help_heading = "Devices")]
    backend: Option<BackendName>,
    /// The most threads that compute on the CPU [default: one for each core]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true, help_heading = "Devices")]
    threads: Option<i32>,
    /// Use one device, or give each some layers, or a part of every layer [default: layer, unless `tune` found
    /// tensor faster]
    #[arg(long, value_name = "MODE", help_heading = "Placement")]
    split_mode: Option<SplitName>,
    /// Which of the selected devices --split-mode none uses [default: 0]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    pub main_gpu: Option<usize>,
    /// Each device's share, such as 1,2 [default: one card if it fits, else by speed and memory]
    #[arg(long, value_delimiter = ',', value_name = "SHARES", value_parser = share, help_heading = "Placement")]
    pub tensor_split: Option<Vec<f32>>,
    /// Layers whose weights go to VRAM; the others stay in RAM. With auto or -1, as many as fit
    #[arg(long, visible_alias = "gpu-layers", value_name = "N|all|auto", default_value = "auto", value_parser = gpu_layers, allow_negative_numbers = true, help_heading = "Placement")]
    n_gpu_layers: GpuLayers,
    /// Positions in the KV cache [default: as many as fit]
    #[arg(short, long, value_name = "N", help_heading = "Placement")]
    ctx_size: Option<usize>,
    /// Tokens of a prompt in one step; 1 uses the decode kernels throughout [default: 512, or up to 4096 with
    /// weights in RAM]
    #[arg(short, long, value_name = "N", help_heading = "Placement")]
    batch_size: Option<NonZeroUsize>,
    /// The same; of the two, the smaller counts
    #[arg(long, value_name = "N", help_heading = "Placement")]
    ubatch_size: Option<NonZeroUsize>,
    #[command(flatten)]
    cache: CacheArgs,
    /// Keep the KV cache in RAM [default: only what does not fit of a given --ctx-size]
    #[arg(long, help_heading = "Placement")]
    no_kv_offload: bool,
    /// The most to use on each device, such as 6G,20G; one size applies to all
    #[arg(long, value_delimiter = ',', value_name = "SIZES", help_heading = "Placement")]
    pub vram_budget: Vec<Size>,
    /// The most RAM for weights [default: what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    host_budget: Option<Size>,
    /// Keep all experts in RAM
    #[arg(long, help_heading = "Weights in RAM")]
    cpu_moe: bool,
    /// Keep the experts of the first N layers in RAM
    #[arg(long, value_name = "N", conflicts_with = "cpu_moe", help_heading = "Weights in RAM")]
    n_cpu_moe: Option<usize>,
    /// The same, as a pattern for those layers' experts, such as exps=CPU
    #[arg(long, value_name = "REGEX=CPU", value_parser = llama_cpp::expert_layers, action = clap::ArgAction::Append, help_heading = "Weights in RAM")]
    override_tensor: Vec<usize>,
    /// VRAM on each device for the most used experts [default: what is left]
    #[arg(long, value_name = "SIZE", help_heading = "Weights in RAM")]
    expert_cache: Option<Size>,
    /// Import them into the GPUs, so that copies need no staging
    #[arg(long, value_name = "WHEN", default_value = "auto", help_heading = "Weights in RAM")]
    pin: PinName,
    /// What computes with them in decoding; auto measures
    #[arg(long, value_name = "WHERE", default_value = "auto", help_heading = "Weights in RAM")]
    host_compute: ComputeName,
    /// How files are read [default: auto]
    #[arg(long, value_name = "MODE", help_heading = "Loading")]
    load_mode: Option<ModeName>,
    /// The same as --load-mode stream
    #[arg(long, conflicts_with = "load_mode", help_heading = "Loading")]
    no_mmap: bool,
    /// Import no host memory: stage for each device separately
    #[arg(long, help_heading = "Loading")]
    pub no_shared_host: bool,
    #[command(flatten)]
    rope: RopeArgs,
}

/// `None` is as many as fit.
#[derive(Clone, Copy)]
struct GpuLayers(Option<usize>);

fn gpu_layers(text: &str) -> Result<GpuLayers, &'static str> {
    match text {
        "auto" | "-1" => Ok(GpuLayers(None)),
        "all" | "-2" => Ok(GpuLayers(Some(ALL_LAYERS))),
        _ => text.parse().map(|count| GpuLayers(Some(count))).or(Err("give a number of layers, all, or auto")),
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|it: &f32| it.is_finite() && *it >= 0.0)
        .ok_or("a share is a number of zero or more")
}

impl ModelArgs {
    /// The mode that was asked for, if any.
    pub fn mode(&self) -> Option<LoadMode> {
        self.load_mode.or(self.no_mmap.then_some(ModeName::Stream)).map(|name| match name {
            ModeName::Auto => LoadMode::Auto,
            ModeName::Mmap => LoadMode::Mmap,
            ModeName::Stream => LoadMode::Stream,
            ModeName::Direct => LoadMode::Direct,
        })
    }

    /// The same flags, for a model that has already been found.
    pub fn at(&self, path: &Path) -> Self {
        Self { name: self.name.at(path), ..self.clone() }
    }

    /// The selected GPUs. None means the CPU.
    pub fn open_gpus(&self) -> Result<Gpus> {
        if self.backend == Some(BackendName::Cpu) || self.devices.device.as_deref() == Some("none") {
            return Ok(Gpus::new());
        }
        let gpus = match vulkan::open(&self.devices.options()) {
            Err(error @ Error::NoGpu { .. }) if self.backend.is_none() => {
                tracing::warn!("{error}. Using the CPU");
                return Ok(Gpus::new());
            }
            gpus => gpus?,
        };
        if self.split_mode != Some(SplitName::None) {
            return Ok(gpus);
        }
        let index = self.main_gpu.unwrap_or(0);
        let count = gpus.len();
        let main = gpus
            .get(index)
            .ok_or_else(|| anyhow!("--main-gpu is {index}; give a number below {count}, the selected devices"))?;
        Ok(vec![main.clone()])
    }

    /// Reads the header, and does `prepare` with it, while the devices start. A model is downloaded only
    /// once its header has passed all that, and has been found to fit.
    pub fn open<T>(&self, prepare: impl Fn(&ModelFile) -> Result<T>) -> Result<(ModelFile, Gpus, T)> {
        match self.name.on_hub()? {
            None => self.open_source(self.name.local_source()?, prepare),
            Some(model) if model.is_cached() => self.open_source(model.download()?.into(), prepare),
            Some(model) => {
                let (preview, gpus, _) = self.open_source(model.preview()?, &prepare)?;
                preview.plan(&self.options(&gpus))?;
                let file = self.open_file(model.download()?.into())?;
                let prepared = prepare(&file)?;
                Ok((file, gpus, prepared))
            }
        }
    }

    /// The same, for a source that is at hand.
    pub fn open_source<T>(
        &self,
        source: Source,
        prepare: impl Fn(&ModelFile) -> Result<T>,
    ) -> Result<(ModelFile, Gpus, T)> {
        self.cache.notice().into_iter().for_each(terminal::note);
        if self.main_gpu.is_some() && self.split_mode != Some(SplitName::None) {
            terminal::note("--main-gpu matters only with --split-mode none");
        }
        std::thread::scope(|scope| {
            let gpus = std::thread::Builder::new().spawn_scoped(scope, || self.open_gpus())?;
            let file = self.open_file(source)?;
            let prepared = prepare(&file)?;
            Ok((file, gpus.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, prepared))
        })
    }

    fn open_file(&self, source: Source) -> Result<ModelFile> {
        let mut file = ModelFile::open_with_rope(source, &self.rope.options())?;
        self.name.pre_tokenizer.iter().try_for_each(|name| file.set_pre_tokenizer(name))?;
        Ok(file)
    }

    /// The most positions that a session of this model will have.
    pub fn largest_context(&self, file: &ModelFile) -> usize {
        self.ctx_size.filter(|&size| size > 0).unwrap_or(file.info().trained_context)
    }

    pub fn options(&self, gpus: &Gpus) -> LoadOptions {
        let mut options = LoadOptions::default();
        if gpus.is_empty() {
            options.devices = Devices::Cpu;
        } else {
            options.devices = Devices::Open(gpus.iter().map(|gpu| gpu.clone() as _).collect());
            options.tensor_split = self.tensor_split.clone().filter(|_| self.split_mode != Some(SplitName::None));
            options.gpu_layers = self.n_gpu_layers.0;
            options.vram_budget = self.vram_budget.iter().map(|size| size.0).collect();
            options.shared_host = !self.no_shared_host;
            let first_layers = self.override_tensor.iter().copied().chain(self.n_cpu_moe).max().unwrap_or(0);
            options.host_expert_layers = if self.cpu_moe { usize::MAX } else { first_layers };
            options.host_kv_cache = self.no_kv_offload;
            options.measuring = Some(terminal::step_bar("measuring the GPUs"));
            options.expert_cache = self.expert_cache.map(|size| size.0);
            options.split_mode = match self.split_mode {
                None => SplitMode::Auto,
                Some(SplitName::None | SplitName::Layer) => SplitMode::Layer,
                Some(SplitName::Tensor) => SplitMode::Tensor,
            };
            options.pin = match self.pin {
                PinName::Auto => PinMode::Auto,
                PinName::On => PinMode::On,
                PinName::Off => PinMode::Off,
            };
            options.host_compute = match self.host_compute {
                ComputeName::Auto => HostCompute::Auto,
                ComputeName::Gpu => HostCompute::Gpu,
                ComputeName::Cpu => HostCompute::Cpu,
            };
        }
        // As in llama.cpp, zero asks for the default.
        options.context = self.ctx_size.filter(|&size| size > 0);
        options.batch = self.batch_size.into_iter().chain(self.ubatch_size).min().map(usize::from);
        options.cache_type = self.cache.cache_type();
        options.threads = self.threads.and_then(|count| count.try_into().ok()).filter(|&count| count > 0);
        options.host_budget = self.host_budget.map(|size| size.0);
        options.mode = self.mode().unwrap_or_default();
        options
    }
}

/// Loads with a progress bar, and says what the plan gave up.
pub fn load(file: ModelFile, mut options: LoadOptions) -> Result<Model> {
    options.progress = Some(terminal::progress_bar("loading"));
    let model = file.load(&options)?;
    let plan = model.plan();
    if options.context.is_none() && plan.context < plan.trained_context {
        let (context, trained) = (plan.context, plan.trained_context);
        terminal::note(format_args!(
            "the context is {context} of the model's {trained} positions; --ctx-size changes it"
        ));
    }
    if plan.context > plan.trained_context {
        tracing::warn!(
            "the model was trained for {} positions, and may lose its way beyond them",
            plan.trained_context
        );
    }
    let by_choice = options.gpu_layers.is_some() || options.host_expert_layers > 0;
    let on_gpus = !matches!(options.devices, Devices::Cpu);
    if on_gpus && !by_choice && plan.host_bytes > 0 {
        terminal::note(format_args!("{} of weights do not fit in VRAM, and stay in RAM", Size(plan.host_bytes)));
    }
    if let Some(notice) = cpu_notice(plan) {
        terminal::note(notice);
    }
    Ok(model)
}

/// Says so if the CPU stands in for a GPU.
pub fn cpu_notice(plan: &Plan) -> Option<String> {
    let relieved = plan.devices.iter().filter(|device| device.host_compute == HostCompute::Cpu);
    // Devices may read the same weights.
    let bytes = relieved.map(|device| device.host_weight_bytes).sum::<usize>().min(plan.host_bytes);
    (bytes > 0).then(|| format!("in decoding the CPU, and no GPU, computes with {} of weights in RAM", Size(bytes)))
}
