//! The parts that run generated models, sized to the device and to the time that there is.

use std::{
    io::Read,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::{Value, json};
use vkinfer::{
    Devices, HostCompute, LoadOptions, Model, ModelFile, Source,
    backend::{Backend, vulkan::VulkanBackend},
    internal::{self, Generated, available_memory},
};

use super::parts::{found, peak_flops};
use crate::runs::Runs;

const USUAL_RUNS: Runs = Runs { n_prompt: 512, n_gen: 128, depth: 0, repetitions: NonZeroUsize::new(2).unwrap() };
const SHORT_RUNS: Runs = Runs { n_prompt: 64, n_gen: 16, ..USUAL_RUNS };
/// A low guess at the bytes a second at which a model is made up and loaded.
const LOAD_RATE: f64 = 5e8;

fn options(gpu: &Arc<VulkanBackend>) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(vec![gpu.clone()]);
    options.context = Some(1024);
    options
}

pub fn load(gpu: &Arc<VulkanBackend>, limit: Duration) -> Result<()> {
    let affordable = (LOAD_RATE * limit.as_secs_f64() / 8.0) as usize;
    let room = affordable.min(gpu.free_memory() / 2).min(available_memory() / 4);
    let generated = Generated::BIG.shortened().find(|it| it.bytes() <= room).unwrap_or(Generated::SMALL);
    found(json!({"model": generated.to_string(), "weight_bytes": generated.bytes()}));
    let mut bytes = Vec::with_capacity(generated.bytes() + (1 << 20));
    generated.reader().read_to_end(&mut bytes)?;

    let mut options = options(gpu);
    options.warm_up = None;
    // A device may import the first in place. The second goes through staging, as a file that is read does.
    for (name, source) in [("memory", Source::memory(bytes)), ("a reader", Source::seekable(generated.reader()))] {
        let start = Instant::now();
        let model = Model::load(source, &options)?;
        let seconds = start.elapsed().as_secs_f64();
        internal::verify(&model, Source::seekable(generated.reader()))?;
        let rung = model.plan().devices.first().map(|device| device.rung);
        let gbps = generated.bytes() as f64 / seconds / 1e9;
        found(json!({"loads": [{"source": name, "import": rung, "seconds": seconds, "gbps": gbps}]}));
    }
    Ok(())
}

pub fn dense(gpu: &Arc<VulkanBackend>, limit: Duration) -> Result<()> {
    let room = gpu.free_memory() / 4 * 3;
    let (generated, runs) = sized(gpu, Generated::LLAMA_8B, room, limit)?.unwrap_or((Generated::SMALL, SHORT_RUNS));
    found(describe(generated, runs));
    found(measure(gpu, generated, runs, &options(gpu))?);
    // By now the kernels have been tried.
    found(json!({"runs_without": internal::gpu::avoided_features(gpu)}));
    Ok(())
}

pub fn mixture(gpu: &Arc<VulkanBackend>, limit: Duration) -> Result<()> {
    let room = gpu.free_host_memory().min(available_memory() / 2);
    let large = sized(gpu, Generated::QWEN3_30B_A3B, room, limit / 2)?;
    let (generated, runs) = large.unwrap_or((Generated::SMALL_MOE, SHORT_RUNS));
    let mut options = options(gpu);
    options.host_expert_layers = usize::MAX;
    // A large card could cache them all, and then nothing would be read from RAM.
    options.expert_cache = Some((generated.bytes() / 4).min(gpu.free_memory() / 4));
    found(describe(generated, runs));
    found(json!({"expert_cache_bytes": options.expert_cache}));
    for compute in [HostCompute::Cpu, HostCompute::Gpu] {
        options.host_compute = compute;
        let mut row = measure(gpu, generated, runs, &options)?;
        row["misses_on"] = json!(compute);
        found(json!({"runs": [row]}));
    }
    Ok(())
}

/// As many layers of `whole` as fit in `room`, and as take about half of `limit`. `None` if that is too few.
fn sized(gpu: &VulkanBackend, whole: Generated, room: usize, limit: Duration) -> Result<Option<(Generated, Runs)>> {
    let ceilings = internal::gpu::ceilings(gpu)?;
    // Kernels reach a part of a ceiling.
    let flops = peak_flops(gpu, ceilings.flops)? / 4.0;
    let read_rate = ceilings.read_bytes_per_second / 2.0;
    let info = ModelFile::open(Source::seekable(whole.reader()))?.info();
    let prefill = f64::from(USUAL_RUNS.n_prompt) * internal::prefill_flops(&info) as f64 / flops;
    let decode = f64::from(USUAL_RUNS.n_gen) * internal::decode_bytes(&info) as f64 / read_rate;
    let seconds = whole.bytes() as f64 / LOAD_RATE + (1 + USUAL_RUNS.repetitions.get()) as f64 * (prefill + decode);
    let affordable = (whole.bytes() as f64 * limit.as_secs_f64() / 2.0 / seconds) as usize;
    Ok(whole.shortened().find(|it| it.bytes() <= room.min(affordable)).map(|it| (it, USUAL_RUNS)))
}

fn describe(generated: Generated, runs: Runs) -> Value {
    json!({"model": generated.to_string(), "weight_bytes": generated.bytes(), "n_prompt": runs.n_prompt, "n_gen": runs.n_gen})
}

fn measure(gpu: &Arc<VulkanBackend>, generated: Generated, runs: Runs, options: &LoadOptions) -> Result<Value> {
    let start = Instant::now();
    let model = Model::load(Source::seekable(generated.reader()), options)?;
    let ready = start.elapsed().as_secs_f64();
    let info = model.info();
    let [prefill, decode] = runs.measure(&model, &vec![gpu.clone()], &runs.random_tokens(info.vocabulary)?)?;
    let mut row = json!({
        "ready_seconds": ready,
        "prefill_tps": prefill.tps,
        "prefill_gflops": prefill.tps.map(|rate| rate * internal::prefill_flops(&info) as f64 / 1e9),
        "decode_tps": decode.tps,
        "decode_gbps": decode.tps.map(|rate| rate * internal::decode_bytes(&info) as f64 / 1e9),
    });
    if model.plan().host_bytes > 0 {
        row["pinned_bytes"] = json!(model.plan().devices.first().and_then(|device| device.pinned_bytes));
        row["hit_share"] = json!(decode.hit_rate);
    }
    Ok(row)
}
