//! Tunes for a model: the kernels of a device, and the way to split it.

use std::time::Instant;

use crate::{
    Devices, LoadOptions, ModelFile, Result, Sampler, Sampling, Source, SplitMode,
    backend::{
        CacheType,
        vulkan::{Trial, VulkanBackend},
    },
    error::require,
    tune::{self, SplitGain},
};

/// Each split decodes for this many tokens or seconds, whichever comes first.
const TOKENS: usize = 64;
const SECONDS: f64 = 3.0;

impl VulkanBackend {
    /// Times the kernel variants for every shape in `model`, and stores the winners, which this and
    /// later runs then use. `report` hears of each shape as it is done.
    pub fn tune(&self, model: &ModelFile, cache_type: CacheType, report: impl FnMut(Trial)) -> Result<()> {
        let network = model.network();
        let head = network.head();
        self.tune_graphs(&network.piece(0..head), &network.piece(head..head + 1), cache_type, report)
    }
}

/// Tokens a second in decoding, by split.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SplitTrial {
    /// With [`SplitMode::Layer`], which may come to one card.
    pub layer_tps: f64,
    /// With [`SplitMode::Tensor`].
    pub tensor_tps: f64,
}

/// Measures each device's speed, and then loads the model once with each split and times it. The
/// devices remember the results, by which [`SplitMode::Auto`] and the default shares then go.
pub fn tune_split(source: impl Fn() -> Source, options: &LoadOptions) -> Result<SplitTrial> {
    let devices = options.open_devices()?;
    require!(devices.len() > 1, "comparing splits needs several devices; name them in the device list");
    tune::speeds::measure(&devices, options.measuring.as_ref())?;
    let gain = SplitGain::new(ModelFile::open(source())?.network(), &devices);
    let rate = |split_mode| -> Result<f64> {
        let options =
            LoadOptions { devices: Devices::Open(devices.clone()), split_mode, warm_up: None, ..options.clone() };
        let mut session = ModelFile::open(source())?.load(&options)?.session()?;
        let mut greedy = Sampler::new(&Sampling::greedy())?;
        let mut token = 0;
        let mut start = Instant::now();
        let mut timed = 0;
        while timed < TOKENS && (timed < 2 || start.elapsed().as_secs_f64() < SECONDS) {
            session.rewind(session.context() - 1);
            session.feed(&[token])?;
            token = session.sample(&mut greedy)?;
            timed += 1;
            // The first step compiles its kernels.
            start = if timed == 1 { Instant::now() } else { start };
        }
        Ok((timed - 1) as f64 / start.elapsed().as_secs_f64())
    };
    let trial = SplitTrial { layer_tps: rate(SplitMode::Layer)?, tensor_tps: rate(SplitMode::Tensor)? };
    gain.set(trial.tensor_tps / trial.layer_tps).map(|()| trial)
}
