//! Decides whether a GPU or the CPU multiplies by weights in host memory.

use std::time::{Duration, Instant};

use crate::{
    Error, HostCompute, Result,
    backend::{Backend, Bindings, Shard, Step, latency::submission_time},
    graph::{Builder, Weight},
    load::Weights,
    plan::DevicePlacement,
    units::MIB,
};

/// Together more than a processor caches.
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 16 * MIB;

/// What computes with a device's weights in host memory, in decoding.
#[derive(Clone, Copy)]
pub(crate) struct HostChoice {
    /// Never `Auto`.
    pub compute: HostCompute,
    /// Known if the choice was measured. Experts that miss a cache then go by the hit rate.
    pub speeds: Option<HostSpeeds>,
}

#[derive(Clone, Copy)]
pub(crate) struct HostSpeeds {
    /// Bytes of those weights that the device gets through in a second, and that the CPU does.
    pub bus: f64,
    pub cpu: f64,
    /// Seconds from the device to the host and back.
    pub round_trip: f64,
}

impl HostChoice {
    pub fn fixed(compute: HostCompute) -> Self {
        Self { compute, speeds: None }
    }

    pub fn is_cpu(&self) -> bool {
        self.compute == HostCompute::Cpu
    }
}

/// What the weights hold makes no difference, so this can run before they are loaded.
pub(crate) fn faster_for_host_weights(
    placed: &DevicePlacement,
    weights: &Weights,
    cpu: &dyn Backend,
) -> Result<HostChoice> {
    let hosted = placed.hosted_matrices();
    let Some(&largest) = hosted.iter().max_by_key(|weight| weight.bytes()) else {
        return Ok(HostChoice::fixed(HostCompute::Gpu));
    };
    let alike = hosted.iter().filter(|it| (it.dtype, it.columns) == (largest.dtype, largest.columns));
    let mut shards = Vec::from_iter(alike.flat_map(|weight| &weights[&weight.id]));
    shards.sort_by_key(|shard| std::cmp::Reverse(shard.rows.len()));
    let rows = shards[0].rows.len().min(SAMPLE_BYTES.div_ceil(largest.row_bytes()));
    let shards = Vec::from_iter(shards.into_iter().filter(|shard| shard.rows.len() >= rows).take(SAMPLES));
    let sample = Weight { rows, ..largest };
    let speed = |backend| {
        time(backend, sample, &shards).map(|time| (shards.len() * sample.bytes()) as f64 / time.as_secs_f64())
    };
    let on_device = speed(placed.backend()).and_then(|bus| Ok((bus, submission_time(placed.backend(), &[])?)));
    match (on_device, speed(cpu)?) {
        (Err(error @ Error::DeviceLost { .. }), _) => Err(error),
        (Err(_), _) => Ok(HostChoice::fixed(HostCompute::Cpu)),
        (Ok((bus, round_trip)), cpu) => {
            let name = &placed.backend().capabilities().name;
            tracing::info!("{name} reads weights in RAM at {:.1} GB/s, and the CPU at {:.1}", bus / 1e9, cpu / 1e9);
            let compute = if bus >= cpu { HostCompute::Gpu } else { HostCompute::Cpu };
            Ok(HostChoice { compute, speeds: Some(HostSpeeds { bus, cpu, round_trip: round_trip.as_secs_f64() }) })
        }
    }
}

/// The best time for one token through the first rows of each shard.
fn time(backend: &dyn Backend, like: Weight, shards: &[&Shard]) -> Result<Duration> {
    let mut graph = Builder::new();
    let x = graph.input(like.columns);
    let mut sum = None;
    let mut weights = Weights::new();
    for (id, shard) in shards.iter().enumerate() {
        weights.insert(id, vec![Shard::new(0..like.rows, shard.buffer.slice(0, like.bytes())?)]);
        let product = graph.matmul(x, Weight { id, ..like });
        sum = Some(sum.map_or(product, |sum| graph.add(sum, product)));
    }
    let graph = graph.finish()?;
    let input = backend.allocate_host(4 * like.columns)?;
    input.host()?.write()?.fill(0);
    let scratch = backend.allocate(backend.scratch_bytes(&graph, 1))?;
    let output = backend.allocate(4 * like.rows)?;
    let mut program =
        backend.compile(&graph, &Bindings { weights, inputs: vec![input], ..Bindings::new(1, scratch, output) })?;
    (0..3).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        program.submit(Step::new(0, &[])).and_then(|()| program.wait())?;
        Ok(best.min(start.elapsed()))
    })
}
