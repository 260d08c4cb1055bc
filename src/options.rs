//! How a model is placed and loaded.

use std::{fmt, sync::Arc};

use serde::Serialize;

use crate::{
    OnProgress, Result,
    backend::{Backend, CacheType, cpu::CpuBackend, vulkan},
    threads,
};

/// How a model is placed and loaded. The defaults fit it to the GPUs that are present.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where it runs.
    pub devices: Devices,
    /// How it is divided among several devices.
    pub split_mode: SplitMode,
    /// Each device's share. By default a model stays on one card if it fits, and is otherwise shared
    /// by measured speed, as far as memory allows.
    pub tensor_split: Option<Vec<f32>>,
    /// How many layers keep their weights in device memory. The others stay in host memory.
    /// By default, as many weights as fit.
    pub gpu_layers: Option<usize>,
    /// How many layers, from the first, keep their experts in host memory even if there is room.
    pub host_expert_layers: usize,
    /// Bytes on each device for the most used experts. By default, what is left.
    pub expert_cache: Option<usize>,
    /// Keeps the keys and values that grow with the context in host memory. By default that happens only to as many
    /// layers as must, for a given [`context`](Self::context) that does not fit otherwise.
    pub host_kv_cache: bool,
    /// Whether devices import the weights that stay in host memory.
    pub pin: PinMode,
    /// What computes with those weights in decoding.
    pub host_compute: HostCompute,
    /// Positions in a session. By default as many as fit, up to what the model was trained for.
    pub context: Option<usize>,
    /// How many sessions at once the plan leaves room for. By default one.
    pub sessions: usize,
    /// How many sequences an [`Engine`](crate::Engine) runs at once. They share the context's positions. By default one.
    pub parallel: usize,
    /// Where an engine gets tokens to check beside the next one. By default nowhere, since the plan must leave room
    /// for that, and a [`Session`](crate::Session) has no use for it.
    pub speculation: Speculation,
    /// Plans and warms up for an engine, even with one sequence and no drafts.
    #[doc(hidden)]
    pub for_engine: bool,
    /// Tokens of a prompt in one step. By default 512, or fewer if that does not fit, or up to 4,096 where
    /// weights are streamed.
    pub batch: Option<usize>,
    /// How keys and values are stored.
    pub cache_type: CacheType,
    /// The most bytes to use on each device. A single entry applies to all.
    pub vram_budget: Vec<usize>,
    /// The most bytes of weights to keep in host memory. By default, what is free.
    pub host_budget: Option<usize>,
    /// The most threads that compute on the processor. By default, one for each core.
    pub threads: Option<usize>,
    /// How files are read.
    pub mode: LoadMode,
    /// Whether devices import host memory. Without it, each stages through memory of its own.
    pub shared_host: bool,
    /// While the weights load, makes the first session, and compiles the kernels for decoding and for
    /// a prompt of this many tokens. By default 64.
    pub warm_up: Option<usize>,
    /// Hears how far the load is, and can cancel it.
    pub progress: Option<OnProgress>,
    /// Hears how many samples of the devices' speeds have been taken, if a plan needs them and none are kept.
    pub measuring: Option<OnProgress>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            devices: Devices::Vulkan(Default::default()),
            split_mode: SplitMode::default(),
            tensor_split: None,
            gpu_layers: None,
            host_expert_layers: 0,
            expert_cache: None,
            host_kv_cache: false,
            pin: PinMode::default(),
            host_compute: HostCompute::default(),
            context: None,
            sessions: 1,
            parallel: 1,
            speculation: Speculation::None,
            for_engine: false,
            batch: None,
            cache_type: CacheType::default(),
            vram_budget: Vec::new(),
            host_budget: None,
            threads: None,
            mode: LoadMode::default(),
            shared_host: true,
            warm_up: Some(64),
            progress: None,
            measuring: None,
        }
    }
}

impl LoadOptions {
    pub(crate) fn open_devices(&self) -> Result<Vec<Arc<dyn Backend>>> {
        Ok(match &self.devices {
            Devices::Vulkan(options) => vulkan::open(options)?.into_iter().map(|gpu| gpu as _).collect(),
            Devices::Cpu => vec![Arc::new(self.cpu())],
            Devices::Open(backends) => backends.clone(),
        })
    }

    /// The threads spin between operations, so more of them than cores would only get in each other's way.
    pub(crate) fn cpu(&self) -> CpuBackend {
        self.threads.filter(|&count| count < threads::cores()).map_or_else(CpuBackend::new, CpuBackend::with_threads)
    }
}

/// Where a model runs.
#[derive(Clone)]
#[non_exhaustive]
pub enum Devices {
    /// Vulkan devices, opened for this model. Without one, loading fails with
    /// [`Error::NoGpu`](crate::Error::NoGpu).
    Vulkan(vulkan::VulkanOptions),
    /// The processor.
    Cpu,
    /// Devices that are already open, and that other models may share.
    Open(Vec<Arc<dyn Backend>>),
}

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vulkan(options) => options.fmt(f),
            Self::Cpu => f.write_str("Cpu"),
            Self::Open(backends) => f.debug_list().entries(backends.iter().map(|it| &it.capabilities().name)).finish(),
        }
    }
}

/// How files are read. Sources that are not files ignore it.
///
/// If a mapped file is truncated, or its disk fails, the operating system may kill the process.
/// `Stream` and `Direct` map nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LoadMode {
    /// Chooses by what the devices import, and by what is in the page cache.
    #[default]
    Auto,
    /// Maps the file.
    Mmap,
    /// Reads through the page cache.
    Stream,
    /// Reads past the page cache, or through it where the file system refuses that.
    Direct,
}

/// How a model is divided among several devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SplitMode {
    /// `Layer`, unless [`tune_split`](crate::tune_split) measured `Tensor` to be faster on these devices.
    #[default]
    Auto,
    /// Each device has some of the layers. They work at once on a prompt, and in turn in decoding.
    Layer,
    /// Each device has a part of every layer. They always work at once, and meet twice a layer.
    Tensor,
}

/// Whether devices import the weights that stay in host memory, and so reach them without a copy by
/// the processor. What a device refuses is staged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PinMode {
    /// If they fit in RAM, as far as the driver's budget goes, and unless it slows every submission.
    #[default]
    Auto,
    /// As far as RAM goes.
    On,
    /// They stay in the file's mapping, where there is one.
    Off,
}

/// What computes with weights in host memory in decoding. For a prompt they stream to the GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HostCompute {
    /// Whichever measures faster during the load. For experts that a cache misses, that follows its hit rate.
    #[default]
    Auto,
    /// The devices that the layers run on. A card reads them across the bus.
    Gpu,
    /// The processor.
    Cpu,
}

/// Where an [`Engine`](crate::Engine) gets drafts: guesses at the next few tokens, which one pass then checks.
/// They change how fast a reply comes, and not what it says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// A pass gives each sequence one token.
    #[default]
    None,
    /// `Ngram`, beside the model of [`ModelFile::set_draft`](crate::ModelFile::set_draft) if there is one, or else
    /// beside `Mtp` where that can be had without slowing the model down.
    Auto,
    /// What followed the last few tokens earlier in the prompt or the reply.
    Ngram,
    /// The model's own prediction block. Loading fails without one.
    Mtp,
}

macro_rules! display_in_lowercase {
    ($($choice:ty),+) => {$(
        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )+};
}
display_in_lowercase!(LoadMode, SplitMode, PinMode, HostCompute);
