//! The flags that choose a model and its devices, and the loading that they describe.

use std::{
    io::{self, IsTerminal},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use clap::{ValueEnum, builder::PossibleValuesParser};
use vkinfer::{
    DType, Devices, Error, HostCompute, LoadMode, LoadOptions, Model, ModelFile, PinMode, Plan, Size, Source,
    SplitMode, Tokenizer,
    backend::{
        CacheType,
        vulkan::{self, Kernels, VulkanBackend, VulkanOptions},
    },
    hub::{self, Hub},
};

use crate::terminal;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub type Gpus = Vec<Arc<VulkanBackend>>;

#[derive(clap::Args, Clone)]
pub struct DeviceArgs {
    /// Indices, UUIDs or parts of names, in order [default: VKINFER_VISIBLE_DEVICES, else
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

#[derive(clap::Args, Clone)]
pub struct ModelName {
    /// A GGUF file, a folder, a hub name (org/repo, org/repo:Q4_K_M), or - for standard input
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// How to cut text into words, for a GGUF whose name for that is unknown, wrong or missing
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Tokenizer::pre_tokenizers()), hide_possible_values = true)]
    pub pre_tokenizer: Option<String>,
}

impl ModelName {
    pub fn is_stdin(&self) -> bool {
        self.model == Path::new("-")
    }

    /// The local path, after a download if that is what it takes.
    pub fn path(&self) -> Result<PathBuf> {
        ensure!(!self.is_stdin(), "this command needs a file, not standard input");
        let Some(name) = self.model.to_str().filter(|name| !self.model.exists() && hub::is_model_name(name)) else {
            return Ok(self.model.clone());
        };
        let mut hub = Hub::default();
        hub.progress = Some(terminal::progress_bar("downloading"));
        Ok(hub.fetch(name)?)
    }

    pub fn source(&self) -> Result<Source> {
        if !self.is_stdin() {
            return self.path().map(Source::path);
        }
        ensure!(!io::stdin().is_terminal(), "-m - reads the model from standard input; pipe a GGUF into it");
        Ok(Source::stream(io::stdin()))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BackendName {
    Vulkan,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CacheName {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

impl From<CacheName> for CacheType {
    fn from(name: CacheName) -> Self {
        match name {
            CacheName::F16 => Self::F16,
            CacheName::Q8_0 => Self::Q8_0,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    Auto,
    Mmap,
    Stream,
    Direct,
}

#[derive(Clone, Copy, ValueEnum)]
enum SplitName {
    Layer,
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
    /// Give each device some layers, or a part of every layer [default: layer, unless `tune` found
    /// tensor faster]
    #[arg(long, value_name = "MODE", help_heading = "Placement")]
    split_mode: Option<SplitName>,
    /// Each device's share, such as 1,2 [default: one card if it fits, else by speed and memory]
    #[arg(long, value_delimiter = ',', value_name = "SHARES", value_parser = share, help_heading = "Placement")]
    pub tensor_split: Option<Vec<f32>>,
    /// Layers whose weights go to VRAM; the others stay in RAM [default: as many as fit]
    #[arg(long, visible_alias = "gpu-layers", value_name = "N", help_heading = "Placement")]
    n_gpu_layers: Option<usize>,
    /// Positions in the KV cache [default: as many as fit]
    #[arg(short, long, value_name = "N", help_heading = "Placement")]
    ctx_size: Option<usize>,
    /// Tokens of a prompt in one step; 1 uses the decode kernels throughout [default: 512]
    #[arg(short, long, value_name = "N", help_heading = "Placement")]
    batch_size: Option<NonZeroUsize>,
    /// How keys and values are stored
    #[arg(long, value_name = "TYPE", default_value = "f16", help_heading = "Placement")]
    cache_type: CacheName,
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
    /// VRAM on each device for recently used experts [default: what is left]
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
        Self { name: ModelName { model: path.to_owned(), ..self.name.clone() }, ..self.clone() }
    }

    /// The selected GPUs. None means the CPU.
    pub fn open_gpus(&self) -> Result<Gpus> {
        if self.backend == Some(BackendName::Cpu) {
            return Ok(Gpus::new());
        }
        match vulkan::open(&self.devices.options()) {
            Err(error @ Error::NoGpu { .. }) if self.backend.is_none() => {
                tracing::warn!("{error}. Using the CPU");
                Ok(Gpus::new())
            }
            gpus => Ok(gpus?),
        }
    }

    /// Reads the header, and does `prepare` with it, while the devices start.
    pub fn open<T>(&self, prepare: impl FnOnce(&mut ModelFile) -> Result<T>) -> Result<(ModelFile, Gpus, T)> {
        self.open_source(self.name.source()?, prepare)
    }

    /// The same, for a model other than the one that the flags name.
    pub fn open_source<T>(
        &self,
        source: Source,
        prepare: impl FnOnce(&mut ModelFile) -> Result<T>,
    ) -> Result<(ModelFile, Gpus, T)> {
        std::thread::scope(|scope| {
            let gpus = std::thread::Builder::new().spawn_scoped(scope, || self.open_gpus())?;
            let mut file = ModelFile::open(source)?;
            self.name.pre_tokenizer.iter().try_for_each(|name| file.set_pre_tokenizer(name))?;
            let prepared = prepare(&mut file)?;
            Ok((file, gpus.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, prepared))
        })
    }

    pub fn options(&self, gpus: &Gpus) -> LoadOptions {
        let mut options = LoadOptions::default();
        if gpus.is_empty() {
            options.devices = Devices::Cpu;
        } else {
            options.devices = Devices::Open(gpus.iter().map(|gpu| gpu.clone() as _).collect());
            options.tensor_split = self.tensor_split.clone();
            options.gpu_layers = self.n_gpu_layers;
            options.vram_budget = self.vram_budget.iter().map(|size| size.0).collect();
            options.shared_host = !self.no_shared_host;
            options.host_expert_layers = if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.unwrap_or(0) };
            options.expert_cache = self.expert_cache.map(|size| size.0);
            options.split_mode = match self.split_mode {
                None => SplitMode::Auto,
                Some(SplitName::Layer) => SplitMode::Layer,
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
        options.batch = self.batch_size.map(usize::from);
        options.cache_type = self.cache_type.into();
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
