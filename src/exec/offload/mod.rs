//! Runs graphs some of whose weights are in host memory.
//!
//! A graph is cut (`segments`) wherever the host has to step in: to stream weights to the device
//! (`uploader`), to see which experts are wanted (`experts`), or to compute on the CPU. The pieces then
//! run as one program (`program`).

mod cache;
mod experts;
mod program;
mod segment_compiler;
mod segments;
mod uploader;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{AddAssign, Sub},
    sync::{Arc, Once},
};

use parking_lot::Mutex;

use self::{cache::ExpertCache, uploader::Uploader};
use super::compiler::Compiler;
use crate::{
    HostCompute, Result,
    backend::{Backend, BatchProgram, Bindings, Buffer, Program, cpu::CpuBackend},
    graph::{Experts, Graph, Value, WeightUse},
    plan::{DevicePlacement, Packing, SEGMENT_BUFFERS, slot_bytes},
};

/// A matrix that a step uses at most this often is not worth moving to the device.
const FEW_USES: usize = 8;
/// The same for an expert, on average. Read in place, it crosses the bus once for each use.
const FEW_USES_OF_AN_EXPERT: usize = 2;
/// The device takes a dispatch for each shard of experts that it reads in place.
const MOST_SHARDS_IN_PLACE: usize = 4;

/// What an executor has moved from host memory to its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Weights that were copied, or that a GPU read across the bus.
    pub uploaded_bytes: usize,
    /// How often an expert in host memory was looked for in a cache.
    pub expert_lookups: usize,
    /// How often it was there.
    pub expert_hits: usize,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.uploaded_bytes += other.uploaded_bytes;
        self.expert_lookups += other.expert_lookups;
        self.expert_hits += other.expert_hits;
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            uploaded_bytes: self.uploaded_bytes - earlier.uploaded_bytes,
            expert_lookups: self.expert_lookups - earlier.expert_lookups,
            expert_hits: self.expert_hits - earlier.expert_hits,
        }
    }
}

/// How a node gets at its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
enum WeightAccess {
    /// The device reads them where they are.
    Direct,
    /// They are copied to the device first.
    Streamed,
    Cpu,
    /// The host sees which experts are wanted, and gets each computed.
    Routed,
}

/// One executor's means of running weights in host memory on one device. All its sequences share them.
pub(super) struct Offload {
    backend: Arc<dyn Backend>,
    compiler: Compiler,
    cpu: Arc<dyn Backend>,
    hosted: BTreeSet<usize>,
    decodes_on_cpu: bool,
    said_cpu_steps_in: Once,
    /// The two buffers that weights stream through, or none.
    streams: Vec<Buffer>,
    segment_buffers: Vec<Buffer>,
    state: Mutex<State>,
}

struct State {
    uploader: Uploader,
    /// By the id of the experts' gates.
    caches: BTreeMap<usize, ExpertCache>,
    traffic: Traffic,
}

impl Offload {
    pub fn new(
        placed: &DevicePlacement,
        compiler: Compiler,
        compute: HostCompute,
        cpu: &Arc<CpuBackend>,
    ) -> Result<Arc<Self>> {
        let backend = compiler.backend.clone();
        let sizes = placed.offload;
        let allocate = |sizes: Vec<usize>| {
            let sizes = sizes.into_iter().filter(|&bytes| bytes > 0);
            Packing::new(sizes, backend.capabilities().max_buffer).allocate(|bytes| backend.allocate(bytes))
        };
        let cached = |experts: &Experts| sizes.cached_experts > 0 && placed.hosts(experts.gate);
        let layers = Vec::from_iter(placed.graph().mixtures().filter(cached));
        let slots = |experts: &Experts| experts.count.min(sizes.cached_experts);
        let memories = allocate(layers.iter().map(|it| slot_bytes(it, slots(it))).collect())?;
        let caches = layers.iter().zip(memories).map(|(it, memory)| (it.gate.id, ExpertCache::new(memory, slots(it))));
        let state =
            State { uploader: Uploader::new(backend.clone()), caches: caches.collect(), traffic: Traffic::default() };
        Ok(Arc::new(Self {
            cpu: cpu.clone(),
            hosted: placed.on_host.iter().map(|weight| weight.id).collect(),
            decodes_on_cpu: compute == HostCompute::Cpu,
            said_cpu_steps_in: Once::new(),
            streams: allocate(vec![sizes.stream_bytes; 2])?,
            segment_buffers: allocate(vec![sizes.segment_buffer_bytes; SEGMENT_BUFFERS])?,
            state: Mutex::new(state),
            backend,
            compiler,
        }))
    }

    /// Like [`Compiler::compile`], for weights that may be anywhere.
    pub fn compile(
        self: &Arc<Self>,
        graph: &Graph,
        bindings: &Bindings,
        span_rows: &[usize],
    ) -> Result<Box<dyn BatchProgram>> {
        let choose = |value: Value, block_bytes: usize| self.access(graph, value, block_bytes, bindings);
        let accesses = segments::accesses(graph, choose, &self.hosted);
        let multiplies_on_cpu =
            graph.values().any(|it| accesses[it.index()] == WeightAccess::Cpu && !graph.factors(it).is_empty());
        if multiplies_on_cpu && !self.decodes_on_cpu {
            let name = &self.backend.capabilities().name;
            self.said_cpu_steps_in.call_once(|| {
                tracing::warn!("the CPU computes with some weights in RAM, which {name} can neither import nor stream");
            });
        }
        let crosses_bus = !self.backend.capabilities().unified_memory;
        let hosts_any = graph.weights().iter().any(|weight| self.hosted.contains(&weight.id));
        if accesses.iter().all(|&access| access == WeightAccess::Direct) && !(hosts_any && crosses_bus) {
            return self.compiler.compile(graph, bindings, span_rows);
        }
        Ok(Box::new(program::OffloadProgram::compile(self, graph, bindings, span_rows, &accesses)?))
    }

    pub fn traffic(&self) -> Traffic {
        let state = self.state.lock();
        Traffic { uploaded_bytes: state.traffic.uploaded_bytes + state.uploader.carried, ..state.traffic }
    }

    /// Whether prompts stream weights, which costs the same however many tokens share a step.
    pub fn streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// For an operation with weights in host memory, in a block that has `block_bytes` of them.
    fn access(&self, graph: &Graph, value: Value, block_bytes: usize, bindings: &Bindings) -> WeightAccess {
        let shards = |id: usize| bindings.weights.get(&id).into_iter().flatten();
        let weights = graph.node(value).op.weights();
        let is_pinned = weights.iter().all(|weight| shards(weight.id).all(|shard| shard.buffer.is_pinned()));
        let is_rarely_used = is_rarely_used(graph, value, bindings.tokens);
        let prefers_cpu = is_rarely_used && self.decodes_on_cpu;
        // Only the CPU reaches memory that the device has not imported.
        let in_place = if is_pinned { WeightAccess::Direct } else { WeightAccess::Cpu };
        // A device that reads host memory as fast as its own gains nothing from a copy.
        let is_at_hand = is_pinned && self.backend.capabilities().unified_memory;
        let stream = self.streams.first().filter(|_| !is_at_hand);

        match (graph.describe(value).weights, stream) {
            (WeightUse::FileTable, _) => WeightAccess::Cpu,
            // A step reads too little of a table to move it, or to hand the step to the CPU for it.
            (WeightUse::Table | WeightUse::Vectors, _) => in_place,
            // The routes say which experts to stream, or to look for in the cache.
            (WeightUse::Experts { experts, .. }, Some(_))
                if !is_rarely_used || self.state.lock().caches.contains_key(&experts.gate.id) =>
            {
                WeightAccess::Routed
            }
            _ if prefers_cpu => WeightAccess::Cpu,
            (_, None) => in_place,
            // Experts that cannot be read in place, or only in many dispatches, are streamed even for one token.
            (WeightUse::Experts { experts, .. }, _)
                if !is_pinned || shards(experts.gate.id).count() > MOST_SHARDS_IN_PLACE =>
            {
                WeightAccess::Routed
            }
            // A copy crosses the bus just as a read does, and so pays only if it is used again.
            _ if is_rarely_used && is_pinned => in_place,
            (_, Some(stream)) if block_bytes > stream.len() => in_place,
            _ => WeightAccess::Streamed,
        }
    }

    fn compile_on_cpu(&self, graph: &Graph, bindings: Bindings) -> Result<Box<dyn Program>> {
        let scratch = self.cpu.allocate(self.cpu.scratch_bytes(graph, bindings.tokens))?;
        self.cpu.compile(graph, &Bindings { scratch, ..bindings })
    }
}

/// Whether a step of so many tokens uses each weight of `value` too seldom for a copy to pay, as in decoding.
fn is_rarely_used(graph: &Graph, value: Value, tokens: usize) -> bool {
    match graph.describe(value).weights {
        // The tokens are spread over the experts, so a mixture has room for more of them.
        WeightUse::Experts { routes, experts, .. } => {
            tokens <= FEW_USES || tokens * graph.picks(routes) <= FEW_USES_OF_AN_EXPERT * experts.total
        }
        WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable | WeightUse::Matrix(_) => tokens <= FEW_USES,
    }
}
