//! `vkinfer bench`

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde::Serialize;
use vkinfer::{
    Message, Model, ModelFile, Source,
    backend::cpu::CpuBackend,
    internal::{self, Ceilings, Generated, Size, gpu::KernelTime},
};

use crate::{
    WrongUsage,
    args::{self, Gpus, ModelArgs},
    drafts::DraftArgs,
    input, parallel_runs, reply_runs,
    runs::{Phase, Runs},
    terminal::{self, out, row},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runs: Runs,
    /// Decode this many sequences together; the rate is their sum
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroUsize,
    /// Make up a model with random weights: llama-8b, llama-70b, qwen3-32b, qwen3-30b-a3b, big, small or small-moe,
    /// and :LAYERS to change its depth
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "hf_repo", "file"])]
    generated: Option<Generated>,
    /// Take the tokens from this text, and not at random: which experts are used depends on them
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Time the reply to the message in this file, of up to -n tokens, with drafts as in `run`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["generated", "file", "parallel", "profile", "n_prompt", "depth"])]
    reply_to: Option<PathBuf>,
    /// List the time in each kernel, from the GPU's timestamps; this slows the run
    #[arg(long)]
    profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    drafts: DraftArgs,
}

#[derive(Serialize)]
struct Report {
    n_prompt: u32,
    n_gen: u32,
    depth: u32,
    repetitions: NonZeroUsize,
    parallel: NonZeroUsize,
    prefill_tps: Option<f64>,
    decode_tps: Option<f64>,
    /// In the layers' matrices.
    prefill_gflops: Option<f64>,
    /// Of weights, counted once for all sequences.
    decode_gbps: Option<f64>,
    /// Bytes of weights that went from RAM to the GPUs, for each token.
    prefill_uploaded_bytes: Option<usize>,
    decode_uploaded_bytes: Option<usize>,
    /// In decoding, the share of the experts in RAM that were found in a cache.
    expert_hit_rate: Option<f64>,
    devices: Vec<DeviceReport>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    ceilings: Ceilings,
    prefill_profile: Vec<KernelTime>,
    decode_profile: Vec<KernelTime>,
}

pub fn main(args: Args) -> Result<()> {
    if let Some(path) = &args.reply_to {
        return time_reply(&args, path);
    }
    ensure!(!args.drafts.are_asked_for(), WrongUsage("drafts need real text; give a message with --reply-to".into()));
    let text = args.file.as_ref().map(|path| input::read_text("-f", path, &args.model.name)).transpose()?;
    let prepare = |file: &ModelFile| tokens(&args, text.as_deref(), file);
    let (file, gpus, tokens) = match args.generated {
        Some(generated) => args.model.open_source(Source::seekable(generated.reader()), prepare)?,
        None => args.model.open(prepare)?,
    };
    ensure!(!args.profile || !gpus.is_empty(), "--profile needs a Vulkan device");
    // Before the model takes the memory.
    let of_cpu = gpus.is_empty().then(|| internal::cpu_ceilings(&CpuBackend::new()));
    let ceilings = gpus.iter().map(|gpu| internal::gpu::ceilings(gpu)).chain(of_cpu).collect::<Result<Vec<_>, _>>()?;
    if args.profile {
        gpus.iter().try_for_each(|gpu| internal::gpu::start_profile(gpu))?;
    }
    let mut options = args.model.options(&gpus);
    options.parallel = args.parallel.get();
    let model = args::load(file, options)?;
    let [mut prefill, mut decode] = measure(&args, &model, &gpus, &tokens)?;

    let info = model.info();
    let take = |profiles: &mut Vec<_>, device: usize| profiles.get_mut(device).map(std::mem::take).unwrap_or_default();
    let devices = model.plan().devices.iter().map(|it| DeviceReport {
        name: it.name.clone(),
        ceilings: ceilings[it.device],
        prefill_profile: take(&mut prefill.profiles, it.device),
        decode_profile: take(&mut decode.profiles, it.device),
    });
    let report = Report {
        n_prompt: args.runs.n_prompt,
        n_gen: args.runs.n_gen,
        depth: args.runs.depth,
        repetitions: args.runs.repetitions,
        parallel: args.parallel,
        prefill_tps: prefill.tps,
        decode_tps: decode.tps,
        prefill_uploaded_bytes: prefill.uploaded_bytes,
        decode_uploaded_bytes: decode.uploaded_bytes,
        expert_hit_rate: decode.hit_rate,
        prefill_gflops: prefill.tps.map(|rate| rate * internal::prefill_flops(&info) as f64 / 1e9),
        decode_gbps: decode
            .tps
            .map(|rate| rate / args.parallel.get() as f64 * internal::decode_bytes(&info) as f64 / 1e9),
        devices: devices.collect(),
    };
    if args.json { terminal::json(&report) } else { print(&report) }
}

fn time_reply(args: &Args, path: &Path) -> Result<()> {
    let message = [Message::user(input::read_text("--reply-to", path, &args.model.name)?)];
    let (file, gpus, prompt) = args.model.open(|file| Ok(file.tokenizer()?.encode_chat(&message)?))?;
    let model = args.drafts.load(&args.model.name, file, args.model.options(&gpus))?;
    let mut engine = model.engine(&args.drafts.engine_options())?;
    reply_runs::report(&mut engine, &prompt, args.runs.n_gen as usize, args.runs.repetitions, args.json)
}

fn measure(args: &Args, model: &Model, gpus: &Gpus, tokens: &[u32]) -> Result<[Phase; 2]> {
    let sequences = args.parallel.get();
    if sequences == 1 || args.runs.n_gen == 0 {
        return args.runs.measure(model, gpus, tokens);
    }
    let [prefill, _] = Runs { n_gen: 0, ..args.runs }.measure(model, gpus, tokens)?;
    Ok([prefill, parallel_runs::measure(args.runs, sequences, model, gpus, tokens)?])
}

fn tokens(args: &Args, text: Option<&str>, model: &ModelFile) -> Result<Vec<u32>> {
    let Some((path, text)) = args.file.as_ref().zip(text) else {
        return args.runs.random_tokens(model.info().vocabulary);
    };
    let needed = args.runs.tokens_needed()?;
    let tokens = model.tokenizer()?.encode(text)?;
    let (path, found) = (path.display(), tokens.len());
    ensure!(found >= needed, "--file {path} has {found} tokens and the runs take {needed}; lower -p, -n or -r");
    Ok(tokens)
}

fn print(report: &Report) -> Result<()> {
    let Report { n_prompt, n_gen, depth, parallel, .. } = report;
    if let (Some(rate), Some(gflops)) = (report.prefill_tps, report.prefill_gflops) {
        out!("prefill of {n_prompt} at depth {depth}: {rate:.2} tokens/s, {gflops:.1} GFLOP/s")?;
    }
    if let (Some(rate), Some(gbps)) = (report.decode_tps, report.decode_gbps) {
        let together = if parallel.get() > 1 { format!(", {parallel} sequences together") } else { String::new() };
        out!("decode of {n_gen} at depth {depth}{together}: {rate:.2} tokens/s, {gbps:.2} GB/s")?;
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
