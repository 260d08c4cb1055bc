//! `vkinfer bench`

use std::{num::NonZeroUsize, path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use vkinfer::{
    Error, Model, ModelFile, Sampler, Sampling, Session, Size,
    backend::{Ceilings, cpu::CpuBackend, vulkan::KernelTime},
};

use crate::{
    args::{self, Gpus, ModelArgs},
    input,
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
    #[arg(short = 'd', long, visible_alias = "n-depth", value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Take the tokens from this text, and not at random: which experts are used depends on them
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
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
    /// Bytes of weights that went from RAM to the GPUs, for each token.
    prefill_uploaded_bytes: Option<usize>,
    decode_uploaded_bytes: Option<usize>,
    /// In decoding, the share of the experts in RAM that were found in a cache.
    expert_hit_rate: Option<f64>,
    devices: Vec<DeviceReport>,
}

/// The timed runs of prefill or of decoding.
#[derive(Default)]
struct Phase {
    tps: Option<f64>,
    uploaded_bytes: Option<usize>,
    hit_rate: Option<f64>,
    /// For each GPU.
    profiles: Vec<Vec<KernelTime>>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    ceilings: Ceilings,
    prefill_profile: Vec<KernelTime>,
    decode_profile: Vec<KernelTime>,
}

pub fn main(args: Args) -> Result<()> {
    let (file, gpus, tokens) = args.model.open(|file| tokens(&args, file))?;
    ensure!(!args.profile || !gpus.is_empty(), "--profile needs a Vulkan device");
    // Before the model takes the memory.
    let of_cpu = gpus.is_empty().then(|| CpuBackend::new().ceilings());
    let ceilings = gpus.iter().map(|gpu| gpu.ceilings()).chain(of_cpu).collect::<Result<Vec<_>, _>>()?;
    if args.profile {
        gpus.iter().try_for_each(|gpu| gpu.start_profile())?;
    }
    let model = args::load(file, args.model.options(&gpus))?;
    let mut bench = Bench::new(&args, &model, &gpus, tokens)?;
    let mut prefill = bench.run(args.n_prompt as usize, args.n_prompt as usize)?;
    let mut decode = bench.run(args.n_gen as usize, 1)?;

    let info = model.info();
    let take = |profiles: &mut Vec<_>, device: usize| profiles.get_mut(device).map(std::mem::take).unwrap_or_default();
    let devices = model.plan().devices.iter().map(|it| DeviceReport {
        name: it.name.clone(),
        ceilings: ceilings[it.device],
        prefill_profile: take(&mut prefill.profiles, it.device),
        decode_profile: take(&mut decode.profiles, it.device),
    });
    let report = Report {
        n_prompt: args.n_prompt,
        n_gen: args.n_gen,
        depth: args.depth,
        repetitions: args.repetitions,
        prefill_tps: prefill.tps,
        decode_tps: decode.tps,
        prefill_uploaded_bytes: prefill.uploaded_bytes,
        decode_uploaded_bytes: decode.uploaded_bytes,
        expert_hit_rate: decode.hit_rate,
        prefill_gflops: prefill.tps.map(|rate| rate * info.prefill_flops as f64 / 1e9),
        decode_gbps: decode.tps.map(|rate| rate * info.decode_bytes as f64 / 1e9),
        devices: devices.collect(),
    };
    if args.json { terminal::json(&report) } else { print(&report) }
}

/// The tokens before the runs, and then those of each run. A run has its own, or an expert cache
/// would know them already.
fn tokens(args: &Args, model: &ModelFile) -> Result<Vec<u32>> {
    let needed = args.depth as usize + (1 + args.repetitions.get()) * args.n_prompt.max(args.n_gen) as usize;
    ensure!(needed < 1 << 28, "the benchmark would take {needed} tokens; lower -p, -n, -d or -r");
    let Some(path) = &args.file else {
        let (mut random, vocabulary) = (fastrand::Rng::with_seed(1), model.info().vocabulary as u32);
        return Ok((0..needed).map(|_| random.u32(..vocabulary)).collect());
    };
    let tokens = model.tokenizer()?.encode(&input::read_text(path, &args.model.name)?)?;
    let (path, found) = (path.display(), tokens.len());
    ensure!(found >= needed, "--file {path} has {found} tokens and the runs take {needed}; lower -p, -n or -r");
    Ok(tokens)
}

struct Bench<'a> {
    args: &'a Args,
    gpus: &'a Gpus,
    session: Session,
    greedy: Sampler,
    tokens: Vec<u32>,
}

impl<'a> Bench<'a> {
    fn new(args: &'a Args, model: &Model, gpus: &'a Gpus, mut tokens: Vec<u32>) -> Result<Self> {
        let mut session = model.session()?;
        let (needed, context) = (args.depth as usize + args.n_prompt.max(args.n_gen) as usize, session.context());
        ensure!(
            needed <= context,
            "the benchmark needs {needed} positions and the context has {context}; raise --ctx-size"
        );
        session.feed(tokens.drain(..args.depth as usize).as_slice())?;
        Ok(Self { args, gpus, session, greedy: Sampler::new(&Sampling::greedy())?, tokens })
    }

    /// Runs of `count` tokens, which choose a token after every `step` of them.
    fn run(&mut self, count: usize, step: usize) -> Result<Phase> {
        if count == 0 {
            return Ok(Phase::default());
        }
        let profiles = || Vec::from_iter(self.gpus.iter().map(|gpu| gpu.take_profile()));
        let mut run = |tokens: &[u32]| -> Result<_, Error> {
            self.session.rewind(self.args.depth as usize);
            for tokens in tokens.chunks(step) {
                self.session.feed(tokens)?;
                self.session.sample(&mut self.greedy)?;
            }
            Ok(self.session.traffic())
        };
        let before = run(&self.tokens[..step])?;
        profiles();
        let (start, timed) = (Instant::now(), &self.tokens[step..][..self.args.repetitions.get() * count]);
        let after = timed.chunks(count).try_fold(before, |_, tokens| run(tokens))?;
        let lookups = after.expert_lookups - before.expert_lookups;
        Ok(Phase {
            tps: Some(timed.len() as f64 / start.elapsed().as_secs_f64()),
            uploaded_bytes: Some((after.uploaded_bytes - before.uploaded_bytes) / timed.len()),
            hit_rate: (lookups > 0).then(|| (after.expert_hits - before.expert_hits) as f64 / lookups as f64),
            profiles: profiles(),
        })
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
    let [prefill, decode] =
        [report.prefill_uploaded_bytes, report.decode_uploaded_bytes].map(Option::unwrap_or_default);
    if prefill + decode > 0 {
        out!("uploaded a token: {} in prefill, {} in decode", Size(prefill), Size(decode))?;
    }
    if let Some(rate) = report.expert_hit_rate {
        out!("expert cache: {:.1}% hits in decode", 100.0 * rate)?;
    }
    for device in &report.devices {
        let ceilings = device.ceilings;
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
