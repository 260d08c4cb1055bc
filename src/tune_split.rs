//! Measures which way of splitting a model decodes faster.

use std::time::Instant;

use crate::{
    Devices, LoadOptions, ModelFile, Result, Sampler, Sampling, Source, SplitMode,
    error::require,
    plan::{SPEED_KEY, split_key},
};

/// Each split decodes for this many tokens or seconds, whichever comes first.
const TOKENS: usize = 64;
const SECONDS: f64 = 3.0;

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
    for device in &devices {
        device.measure_speed().map_or(Ok(()), |speed| device.remember(SPEED_KEY, speed))?;
    }
    let key = split_key(ModelFile::open(source())?.network(), devices.iter().map(|device| &**device));
    let rate = |split_mode| -> Result<f64> {
        let options =
            LoadOptions { devices: Devices::Open(devices.clone()), split_mode, warm_up: None, ..options.clone() };
        let (mut session, mut greedy) =
            (ModelFile::open(source())?.load(&options)?.session()?, Sampler::new(&Sampling::greedy())?);
        let (mut token, mut start, mut timed) = (0, Instant::now(), 0);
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
    devices[0].remember(&key, trial.tensor_tps / trial.layer_tps).map(|()| trial)
}
