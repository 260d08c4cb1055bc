//! Decides how each node gets at its weights.

use super::Offload;
use crate::{
    backend::{BUFFER_ALIGNMENT, Bindings},
    graph::{Graph, Value, WeightUse},
    plan::MOST_DECODED_TOKENS,
};

/// A matrix that a step uses at most this often is not worth moving to the device.
pub(crate) const FEW_USES: usize = 8;
/// The same for an expert, on average. Read in place, it crosses the bus once for each use.
const FEW_USES_OF_AN_EXPERT: usize = 2;
/// The device takes a dispatch for each shard of experts that it reads in place.
const MOST_SHARDS_IN_PLACE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WeightAccess {
    /// The device reads them where they are.
    Direct,
    /// They are copied to the device first.
    Streamed,
    Cpu,
    /// The host sees which experts are wanted, and copies only those.
    Routed,
}

/// What a program is compiled for, as far as that decides on access.
pub(super) struct Occasion<'a> {
    pub offload: &'a Offload,
    pub bindings: &'a Bindings,
    pub misses_on_cpu: bool,
    /// Whether the host's experts with this gate have a cache, and whether the device can look into that itself.
    pub cached: &'a dyn Fn(usize) -> Option<bool>,
}

impl Occasion<'_> {
    /// For each node.
    pub fn accesses(&self, graph: &Graph) -> Vec<WeightAccess> {
        let hosted = &self.offload.hosted;
        let hosted_bytes = |value: Value| -> usize {
            let factors = graph.factors(value).into_iter().filter(|weight| hosted.contains(&weight.id));
            factors.map(|weight| weight.bytes().next_multiple_of(BUFFER_ALIGNMENT)).sum()
        };
        let mut accesses = Vec::new();
        for block in graph.blocks() {
            let (mixtures, matrices): (Vec<Value>, Vec<Value>) =
                block.clone().map(Value).partition(|&it| is_mixture(graph, it));
            let [expert_bytes, matrix_bytes] =
                [mixtures, matrices].map(|it| it.into_iter().map(hosted_bytes).sum::<usize>());
            for value in block.map(Value) {
                let op = &graph.node(value).op;
                let inputs_are_on_cpu = || op.inputs().iter().all(|input| accesses[input.index()] == WeightAccess::Cpu);
                accesses.push(if graph.describe(value).follows_inputs && inputs_are_on_cpu() {
                    WeightAccess::Cpu
                } else if op.weights().iter().any(|weight| hosted.contains(&weight.id)) {
                    // A block's matrices have the first claim on a stream.
                    self.access(graph, value, matrix_bytes + if is_mixture(graph, value) { expert_bytes } else { 0 })
                } else {
                    WeightAccess::Direct
                });
            }
        }
        accesses
    }

    /// For an operation with weights in host memory, which can be streamed if `block_bytes` fit.
    fn access(&self, graph: &Graph, value: Value, block_bytes: usize) -> WeightAccess {
        let Self { offload, bindings, .. } = self;
        let shards = |id: usize| bindings.weights.get(&id).into_iter().flatten();
        let weights = graph.node(value).op.weights();
        let is_pinned = weights.iter().all(|weight| shards(weight.id).all(|shard| shard.buffer.is_pinned()));
        let is_rarely_used = is_rarely_used(graph, value, bindings.tokens);
        let prefers_cpu = is_rarely_used && offload.choice.is_cpu();
        // Only the CPU reaches memory that the device has not imported.
        let in_place = if is_pinned { WeightAccess::Direct } else { WeightAccess::Cpu };
        // A device that reads host memory as fast as its own gains nothing from a copy.
        let is_at_hand = is_pinned && offload.backend.capabilities().unified_memory;
        let stream = offload.streams.first().filter(|_| !is_at_hand);

        match (graph.describe(value).weights, stream) {
            (WeightUse::FileTable, _) => WeightAccess::Cpu,
            // A step reads too little of a table to move it, or to hand the step to the CPU for it.
            (WeightUse::Table | WeightUse::Vectors, _) => in_place,
            // A prompt wants nearly all experts. Sending them unasked lets the bus run ahead of the routers.
            (WeightUse::Experts { .. }, Some(stream)) if !is_rarely_used => {
                if is_pinned && block_bytes <= stream.len() { WeightAccess::Streamed } else { WeightAccess::Routed }
            }
            (WeightUse::Experts { experts, .. }, Some(_)) => {
                let is_readable = is_pinned && shards(experts.gate.id).count() <= MOST_SHARDS_IN_PLACE;
                match (self.cached)(experts.gate.id) {
                    Some(true) if self.misses_on_cpu => WeightAccess::Cpu,
                    Some(false) | None if prefers_cpu => WeightAccess::Cpu,
                    Some(true) | None if is_readable => WeightAccess::Direct,
                    _ => WeightAccess::Routed,
                }
            }
            _ if prefers_cpu => WeightAccess::Cpu,
            (_, None) => in_place,
            // A copy crosses the bus just as a read does, and so pays only if it is used again.
            _ if is_rarely_used && is_pinned => in_place,
            (_, Some(stream)) if block_bytes > stream.len() => in_place,
            _ => WeightAccess::Streamed,
        }
    }
}

fn is_mixture(graph: &Graph, value: Value) -> bool {
    matches!(graph.describe(value).weights, WeightUse::Experts { .. })
}

/// Whether a step of so many tokens uses each weight of `value` too seldom for a copy to pay, as in decoding.
pub(super) fn is_rarely_used(graph: &Graph, value: Value, tokens: usize) -> bool {
    match graph.describe(value).weights {
        // The tokens are spread over the experts, so a mixture has room for more of them.
        WeightUse::Experts { routes, experts, .. } => {
            let most = FEW_USES_OF_AN_EXPERT * experts.total / graph.picks(routes);
            tokens <= most.clamp(FEW_USES, MOST_DECODED_TOKENS)
        }
        WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable | WeightUse::Matrix(_) => tokens <= FEW_USES,
    }
}
