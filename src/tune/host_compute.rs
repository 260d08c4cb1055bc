//! Decides whether a GPU or the CPU multiplies by weights in host memory.

use std::time::{Duration, Instant};

use crate::{
    Error, HostCompute, Result,
    backend::{Backend, Bindings, Shard, Step},
    graph::{Builder, Weight},
    load::Weights,
    plan::DevicePlacement,
    units::MIB,
};

/// Together more than a processor caches.
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 16 * MIB;

/// What the weights hold makes no difference, so this can run before they are loaded.
pub(crate) fn faster_for_host_weights(
    placed: &DevicePlacement,
    weights: &Weights,
    cpu: &dyn Backend,
) -> Result<HostCompute> {
    let hosted = placed.hosted_matrices();
    let Some(&largest) = hosted.iter().max_by_key(|weight| weight.bytes()) else { return Ok(HostCompute::Gpu) };
    let alike = hosted.iter().filter(|it| (it.dtype, it.columns) == (largest.dtype, largest.columns));
    let mut shards = Vec::from_iter(alike.flat_map(|weight| &weights[&weight.id]));
    shards.sort_by_key(|shard| std::cmp::Reverse(shard.rows.len()));
    let rows = shards[0].rows.len().min(SAMPLE_BYTES.div_ceil(largest.row_bytes()));
    let shards = Vec::from_iter(shards.into_iter().filter(|shard| shard.rows.len() >= rows).take(SAMPLES));
    let time = |backend| time(backend, Weight { rows, ..largest }, &shards);
    match (time(placed.backend()), time(cpu)?) {
        (Err(error @ Error::DeviceLost { .. }), _) => Err(error),
        (Err(_), _) => Ok(HostCompute::Cpu),
        (Ok(gpu), cpu) => {
            tracing::info!(
                "weights in RAM took {gpu:.1?} on {}, and {cpu:.1?} on the CPU",
                placed.backend().capabilities().name
            );
            Ok(if gpu <= cpu { HostCompute::Gpu } else { HostCompute::Cpu })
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
