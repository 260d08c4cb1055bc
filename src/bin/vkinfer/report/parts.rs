//! The parts that measure a device without a model.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use vkinfer::{
    DType,
    backend::{
        Backend,
        vulkan::{self, CheckOptions, VulkanBackend, VulkanOptions},
    },
    internal::{self, RoundTrip, SubmissionCosts, available_memory},
};

use super::{Part, models};
use crate::{bench_load::copy_rate, terminal::out};

/// Formats and batches, from those that matter most, since time may run out.
const LAYERS: [(DType, usize); 14] = [
    (DType::Q4_K, 1),
    (DType::Q4_K, 512),
    (DType::Q6_K, 1),
    (DType::Q6_K, 512),
    (DType::Q8_0, 1),
    (DType::Q8_0, 512),
    (DType::Q4_K, 4),
    (DType::Q4_K, 32),
    (DType::MXFP4, 1),
    (DType::MXFP4, 512),
    (DType::IQ4_XS, 1),
    (DType::IQ4_XS, 512),
    (DType::F16, 1),
    (DType::F16, 512),
];

pub fn run(part: Part, options: &VulkanOptions, limit: Duration) -> Result<()> {
    if part == Part::Devices {
        found(json!({"devices": vulkan::devices(options)?}));
        return Ok(());
    }
    match (part, &vulkan::open(options)?[..]) {
        (Part::Properties, [gpu]) => {
            found(internal::gpu::facts(gpu));
            Ok(())
        }
        (Part::Imports, [gpu]) => imports(gpu),
        (Part::Ceilings, [gpu]) => ceilings(gpu),
        (Part::Exchange, [first, second]) => exchange(first, second),
        (Part::Load, [gpu]) => models::load(gpu, limit),
        (Part::Dense, [gpu]) => models::dense(gpu, limit),
        (Part::Mixture, [gpu]) => models::mixture(gpu, limit),
        (Part::Check, [gpu]) => check(gpu),
        (Part::Kernels, [gpu]) => kernels(gpu),
        (_, gpus) => bail!("the part {} cannot run on {} devices; choose with --device", part.name(), gpus.len()),
    }
}

/// Hands findings to the parent. If that has gone, there is nobody to tell.
pub fn found(findings: Value) {
    let _ = out!("{findings}");
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn imports(gpu: &VulkanBackend) -> Result<()> {
    const PIECE: usize = 256 << 20;
    let mut options = CheckOptions::default();
    options.filter = "import".into();
    gpu.check(&options, |it| {
        found(json!({"memories": [{"memory": it.variant, "passed": it.passed, "outcome": it.detail}]}))
    })?;

    let pieces = (gpu.free_host_memory().min(available_memory()) / 4 / PIECE).clamp(1, 16);
    let costs = SubmissionCosts::measure(gpu, pieces, PIECE)?;
    found(json!({
        "held_bytes": pieces * PIECE,
        "submissions": [
            {"holding": "nothing", "microseconds": microseconds(costs.bare)},
            {"holding": "an import that is not used", "microseconds": costs.import_unused.map(microseconds)},
            {"holding": "an import in use", "microseconds": costs.import_used.map(microseconds)},
            {"holding": "the driver's host memory, in use", "microseconds": microseconds(costs.allocated_used)},
        ],
    }));
    Ok(())
}

fn ceilings(gpu: &Arc<VulkanBackend>) -> Result<()> {
    found(json!({"upload_gbps": copy_rate(std::slice::from_ref(gpu))? / 1e9}));
    let plain = internal::gpu::ceilings(gpu)?;
    let arithmetic = |(kind, rate): (&str, f64)| found(json!({"arithmetic": [{"kind": kind, "gflops": rate / 1e9}]}));
    found(json!({"read_gbps": plain.read_bytes_per_second / 1e9}));
    arithmetic(("f32", plain.flops));
    internal::gpu::matrix_ceilings(gpu)?.into_iter().for_each(arithmetic);
    Ok(())
}

fn exchange(first: &VulkanBackend, second: &VulkanBackend) -> Result<()> {
    let trip = RoundTrip::measure([first, second])?;
    found(json!({"round_trip_microseconds": microseconds(trip.time), "shared_memory": trip.shared}));
    Ok(())
}

fn check(gpu: &VulkanBackend) -> Result<()> {
    let mut options = CheckOptions::default();
    options.quick = true;
    let mut passed = 0;
    let mut failed = 0;
    gpu.check(&options, |check| {
        if check.passed {
            passed += 1;
        } else {
            failed += 1;
            found(json!({"failures": [{"case": check.case, "variant": check.variant, "outcome": check.detail}]}));
        }
        found(json!({"passed": passed, "failed": failed}));
    })?;
    ensure!(failed == 0, "{failed} kernels gave wrong results");
    Ok(())
}

/// The operations a second of the fastest arithmetic that the device has.
pub fn peak_flops(gpu: &VulkanBackend, in_f32: f64) -> Result<f64> {
    Ok(internal::gpu::matrix_ceilings(gpu)?.into_iter().map(|(_, rate)| rate).fold(in_f32, f64::max))
}

fn kernels(gpu: &VulkanBackend) -> Result<()> {
    let ceilings = internal::gpu::ceilings(gpu)?;
    let peak = peak_flops(gpu, ceilings.flops)?;
    Ok(internal::gpu::time_kernels(gpu, &LAYERS, |trial| {
        for (index, candidate) in trial.candidates.iter().enumerate() {
            // A candidate that failed, or was wrong, has no time.
            let read = candidate.seconds.map(|seconds| trial.bytes as f64 / seconds);
            let flops = candidate.seconds.map(|seconds| trial.flops as f64 / seconds);
            found(json!({"candidates": [{
                "problem": trial.problem,
                "variant": candidate.variant,
                "default": index == 0,
                "winner": index == trial.winner,
                "gbps": read.map(|rate| rate / 1e9),
                "read_share": read.map(|rate| rate / ceilings.read_bytes_per_second),
                "gflops": flops.map(|rate| rate / 1e9),
                "peak_share": flops.map(|rate| rate / peak),
            }]}));
        }
    })?)
}
