//! `vkinfer bench`

use std::{num::NonZeroUsize, time::Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use vkinfer::{
    Error, Model, Sampler, Sampling, Session,
    backend::vulkan::{Ceilings, KernelTime},
};

use crate::{
    args::{self, Gpus, ModelArgs},
    terminal::{self, out, row},
};

#[derive(clap::Args)]
pub struct Args {
    /// Tokens of the prompt; 0 skips it
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512)]
    n_prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    n_gen: u32,
    /// Tokens already in the context before each
    #[arg(short = 'd', long, alias = "n-depth", value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Timed runs, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
    /// List the time in each kernel, from the GPU's timestamps; this slows the run
    #[arg(long)]
    profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Serialize)]
struct Report {
    n_prompt: u32,
    n_gen: u32,
    depth: u32,
    repetitions: NonZeroUsize,
    prefill_tps: Option<f64>,
    decode_tps: Option<f64>,
    /// In the layers' matrices.
    prefill_gflops: Option<f64>,
    /// Of weights.
    decode_gbps: Option<f64>,
    devices: Vec<DeviceReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    ceilings: Option<Ceilings>,
    prefill_profile: Vec<KernelTime>,
    decode_profile: Vec<KernelTime>,
}

pub fn main(args: Args) -> Result<()> {
    let (file, gpus, ()) = args.model.open(|_| Ok(()))?;
    ensure!(!args.profile || !gpus.is_empty(), "--profile needs a Vulkan device");
    // Before the model takes the memory.
    let ceilings = gpus.iter().map(|gpu| gpu.ceilings()).collect::<Result<Vec<_>, _>>()?;
    if args.profile {
        gpus.iter().try_for_each(|gpu| gpu.start_profile())?;
    }
    let model = args::load(file, args.model.options(&gpus))?;
    let mut bench = Bench::new(&args, &model, &gpus)?;
    let (prefill_tps, mut prefill) = bench.rate(args.n_prompt as usize, args.n_prompt as usize)?;
    let (decode_tps, mut decode) = bench.rate(args.n_gen as usize, 1)?;

    let info = model.info();
    let take = |profiles: &mut Vec<_>, device: usize| profiles.get_mut(device).map(std::mem::take).unwrap_or_default();
    let devices = model.plan().devices.iter().map(|it| DeviceReport {
        name: it.name.clone(),
        ceilings: ceilings.get(it.device).copied(),
        prefill_profile: take(&mut prefill, it.device),
        decode_profile: take(&mut decode, it.device),
    });
    let report = Report {
        n_prompt: args.n_prompt,
        n_gen: args.n_gen,
        depth: args.depth,
        repetitions: args.repetitions,
        prefill_tps,
        decode_tps,
        prefill_gflops: prefill_tps.map(|rate| rate * info.prefill_flops as f64 / 1e9),
        decode_gbps: decode_tps.map(|rate| rate * info.decode_bytes as f64 / 1e9),
        devices: devices.collect(),
    };
    if args.json { terminal::json(&report) } else { print(&report) }
}

struct Bench<'a> {
    args: &'a Args,
    gpus: &'a Gpus,
    session: Session,
    greedy: Sampler,
    tokens: Vec<u32>,
}

impl<'a> Bench<'a> {
    fn new(args: &'a Args, model: &Model, gpus: &'a Gpus) -> Result<Self> {
        let mut session = model.session()?;
        let (needed, context) = (args.depth as usize + args.n_prompt.max(args.n_gen) as usize, session.context());
        ensure!(
            needed <= context,
            "the benchmark needs {needed} positions and the context has {context}; raise --ctx-size"
        );
        let (mut random, vocabulary) = (fastrand::Rng::with_seed(1), model.info().vocabulary as u32);
        let mut tokens = Vec::from_iter((0..needed).map(|_| random.u32(..vocabulary)));
        session.feed(tokens.drain(..args.depth as usize).as_slice())?;
        Ok(Self { args, gpus, session, greedy: Sampler::new(&Sampling::greedy())?, tokens })
    }

    /// Tokens a second for `count` tokens, choosing a token after every `step` of them; and each
    /// device's profile.
    fn rate(&mut self, count: usize, step: usize) -> Result<(Option<f64>, Vec<Vec<KernelTime>>)> {
        if count == 0 {
            return Ok(Default::default());
        }
        let profiles = || Vec::from_iter(self.gpus.iter().map(|gpu| gpu.take_profile()));
        let mut run = |count: usize| -> Result<(), Error> {
            self.session.rewind(self.args.depth as usize);
            for tokens in self.tokens[..count].chunks(step) {
                self.session.feed(tokens)?;
                self.session.sample(&mut self.greedy)?;
            }
            Ok(())
        };
        run(step)?;
        profiles();
        let (start, repetitions) = (Instant::now(), self.args.repetitions.get());
        (0..repetitions).try_for_each(|_| run(count))?;
        Ok((Some((repetitions * count) as f64 / start.elapsed().as_secs_f64()), profiles()))
    }
}

fn print(report: &Report) -> Result<()> {
    let Report { n_prompt, n_gen, depth, .. } = report;
    if let (Some(rate), Some(gflops)) = (report.prefill_tps, report.prefill_gflops) {
        out!("prefill of {n_prompt} at depth {depth}: {rate:.2} tokens/s, {gflops:.1} GFLOP/s")?;
    }
    if let (Some(rate), Some(gbps)) = (report.decode_tps, report.decode_gbps) {
        out!("decode of {n_gen} at depth {depth}: {rate:.2} tokens/s, {gbps:.2} GB/s")?;
    }
    for device in &report.devices {
        let Some(ceilings) = device.ceilings else { continue };
        let (gflops, gbps) = (ceilings.flops / 1e9, ceilings.read_bytes_per_second / 1e9);
        out!("ceilings of {}: {gflops:.1} GFLOP/s in f32, {gbps:.2} GB/s", terminal::escape(&device.name))?;
        for (phase, profile) in [("prefill", &device.prefill_profile), ("decode", &device.decode_profile)] {
            let total: f64 = profile.iter().map(|it| it.seconds).sum();
            let rows = profile.iter().map(|it| {
                let rate = if it.weight_bytes > 0.0 {
                    format!("{:.2}", it.weight_bytes / it.seconds / 1e9)
                } else {
                    "-".into()
                };
                let each = format!("{:.1}", it.seconds / it.calls as f64 * 1e6);
                row![it.kernel, it.calls, each, format!("{:.1}%", 100.0 * it.seconds / total), rate]
            });
            if !profile.is_empty() {
                out!()?;
                terminal::table(&[phase, "calls", "µs each", "share", "GB/s"], rows)?;
            }
        }
    }
    Ok(())
}
