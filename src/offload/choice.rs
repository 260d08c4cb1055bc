//! Decides whether a GPU or the CPU multiplies by weights in host memory.

use std::time::{Duration, Instant};

use crate::{
    Error, HostCompute, Result,
    backend::{Backend, Bindings, Shard, Step},
    graph::{Builder, Op, Weight},
    load::Weights,
    plan::Share,
    units::MIB,
};

/// Together more than a processor caches.
const SAMPLES: usize = 8;
const SAMPLE_BYTES: usize = 16 * MIB;

/// The matrices that the share leaves in host memory.
fn hosted_matrices(share: &Share) -> Vec<Weight> {
    let graph = share.graph();
    let products = graph.nodes().iter().filter(|node| matches!(node.op, Op::MatMul { .. } | Op::Mixture { .. }));
    products.flat_map(|node| node.op.weights()).filter(|&weight| share.hosts(weight)).collect()
}

/// What computes with the share's weights in host memory. `Auto` if only a measurement can tell.
pub(crate) fn host_compute(share: &Share, asked: HostCompute, is_pinned: impl Fn(Weight) -> bool) -> HostCompute {
    let hosted = hosted_matrices(share);
    match asked {
        _ if share.lives_on_host() => HostCompute::Gpu,
        HostCompute::Auto if hosted.is_empty() => HostCompute::Gpu,
        // Staging reads the weights too, and then they have still to cross the bus.
        HostCompute::Auto if !hosted.into_iter().all(is_pinned) => HostCompute::Cpu,
        // It reads the same RAM as the CPU, and needs no round trip through the host.
        HostCompute::Auto if share.is_unified() => HostCompute::Gpu,
        asked => asked,
    }
}

/// What the weights hold makes no difference, so this can run before they are loaded.
pub(crate) fn faster_for_host_weights(share: &Share, weights: &Weights, cpu: &dyn Backend) -> Result<HostCompute> {
    let hosted = hosted_matrices(share);
    let Some(&largest) = hosted.iter().max_by_key(|weight| weight.bytes()) else { return Ok(HostCompute::Gpu) };
    let alike = hosted.iter().filter(|it| (it.dtype, it.columns) == (largest.dtype, largest.columns));
    let mut shards = Vec::from_iter(alike.flat_map(|weight| &weights[&weight.id]));
    shards.sort_by_key(|shard| std::cmp::Reverse(shard.rows.len()));
    let rows = shards[0].rows.len().min(SAMPLE_BYTES.div_ceil(largest.row_bytes()));
    let shards = Vec::from_iter(shards.into_iter().filter(|shard| shard.rows.len() >= rows).take(SAMPLES));
    let time = |backend| time(backend, Weight { rows, ..largest }, &shards);
    match (time(share.backend()), time(cpu)?) {
        (Err(error @ Error::DeviceLost { .. }), _) => Err(error),
        (Err(_), _) => Ok(HostCompute::Cpu),
        (Ok(gpu), cpu) => {
            tracing::info!(
                "weights in RAM took {gpu:.1?} on {}, and {cpu:.1?} on the CPU",
                share.backend().capabilities().name
            );
            Ok(if gpu <= cpu { HostCompute::Gpu } else { HostCompute::Cpu })
        }
    }
}

/// The best time for one token through the first rows of each shard.
fn time(backend: &dyn Backend, like: Weight, shards: &[&Shard]) -> Result<Duration> {
    let mut graph = Builder::new();
    let (x, mut sum, mut weights) = (graph.input(like.columns), None, Weights::new());
    for (id, shard) in shards.iter().enumerate() {
        weights.insert(id, vec![Shard::new(0..like.rows, shard.buffer.slice(0, like.bytes())?)]);
        let product = graph.matmul(x, Weight { id, ..like });
        sum = Some(sum.map_or(product, |sum| graph.add(sum, product)));
    }
    let (graph, input) = (graph.finish()?, backend.allocate_host(4 * like.columns)?);
    input.host()?.write()?.fill(0);
    let (scratch, output) = (backend.allocate(backend.scratch_bytes(&graph, 1))?, backend.allocate(4 * like.rows)?);
    let mut program =
        backend.compile(&graph, &Bindings { weights, inputs: vec![input], ..Bindings::new(1, scratch, output) })?;
    (0..3).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        program.submit(Step::new(0, &[])).and_then(|()| program.wait())?;
        Ok(best.min(start.elapsed()))
    })
}
