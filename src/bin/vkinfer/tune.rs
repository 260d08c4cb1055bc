//! `vkinfer tune`

use anyhow::Result;
use vkinfer::{
    Devices, Error, LoadOptions, ModelFile, Source,
    backend::{
        Backend,
        vulkan::{self, Trial},
    },
    internal,
};

use crate::{
    args::DeviceArgs,
    kv_cache::CacheArgs,
    model_name::ModelName,
    terminal::{self, out},
};

#[derive(clap::Args)]
#[command(mut_arg("pre_tokenizer", |flag| flag.hide(true)))]
pub struct Args {
    #[command(flatten)]
    model: ModelName,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    devices: DeviceArgs,
}

pub fn main(args: Args) -> Result<()> {
    let path = args.model.path()?;
    let (file, gpus) = (ModelFile::open(&path)?, vulkan::open(&args.devices.options())?);
    for gpu in &gpus {
        out!("{}", terminal::escape(&gpu.capabilities().name))?;
        let mut printed = Ok(());
        gpu.tune(&file, args.cache.cache_type(), |trial| {
            if printed.is_ok() {
                printed = out!("  {}", summary(&trial));
            }
        })?;
        printed?;
        match internal::gpu::tuning_file(gpu) {
            Some(path) => terminal::note(format_args!("stored in {}", path.display())),
            None => tracing::warn!("nothing was stored, since there is no cache folder; set VKINFER_CACHE"),
        }
    }
    if gpus.len() > 1 {
        let mut options = LoadOptions::default();
        options.devices = Devices::Open(gpus.into_iter().map(|gpu| gpu as _).collect());
        (options.cache_type, options.context) = (args.cache.cache_type(), Some(256));
        match vkinfer::tune_split(|| Source::path(&path), &options) {
            Ok(it) => out!("decode: {:.2} tokens/s split by layer, {:.2} by tensor", it.layer_tps, it.tensor_tps)?,
            Err(error @ Error::DoesNotFit { .. }) => tracing::warn!("the splits were not compared, since {error}"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn summary(trial: &Trial) -> String {
    let winner = &trial.candidates[trial.winner];
    let seconds = winner.seconds.unwrap_or(f64::NAN);
    let (gbps, gflops) = (trial.bytes as f64 / seconds / 1e9, trial.flops as f64 / seconds / 1e9);
    let mut line = format!("{:40} {:36} {gbps:8.2} GB/s {gflops:9.1} GFLOP/s", trial.problem, winner.variant);
    if let Some(default) = trial.candidates[0].seconds.filter(|_| trial.winner > 0) {
        line += &format!("  {:.2}x the default", default / seconds);
    }
    for rejected in trial.candidates.iter().filter(|it| it.seconds.is_none()) {
        line += &format!("\n    rejected, as it failed or was wrong: {}", rejected.variant);
    }
    line
}
