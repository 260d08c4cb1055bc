//! Runs graphs some of whose weights are in host memory.
//!
//! A graph is cut (`segments`) wherever the host has to step in: to stream weights to the device
//! (`ferry`), to see which experts are wanted (`experts`), or to compute on the CPU. The pieces then
//! run as one program (`program`).

mod cache;
mod choice;
mod experts;
mod ferry;
mod program;
mod segments;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Once},
};

pub(crate) use choice::{faster_for_host_weights, host_compute};
use parking_lot::Mutex;

use self::{cache::ExpertCache, ferry::Ferry};
use crate::{
    HostCompute, Result,
    backend::{Backend, Bindings, Buffer, Program, cpu::CpuBackend},
    graph::{Experts, Graph, Op},
    plan::{PORTS, Packing, Share, slot_bytes},
};

/// Up to this many tokens count as decoding, in which a weight is used too little to be worth moving.
const DECODING: usize = 8;
/// The device takes a dispatch for each shard of experts that it reads in place.
const MOST_SHARDS_IN_PLACE: usize = 4;

/// What a session has moved from host memory to its devices.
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

/// How a node gets at its weights.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// The device reads them where they are.
    Direct,
    /// They are copied to the device first.
    Streamed,
    Cpu,
    /// The host sees which experts are wanted, and gets each computed.
    Routed,
}

/// One session's means of running weights in host memory on one device.
pub(crate) struct Offload {
    backend: Arc<dyn Backend>,
    cpu: Arc<dyn Backend>,
    hosted: BTreeSet<usize>,
    decodes_on_cpu: bool,
    said_cpu_steps_in: Once,
    /// The two buffers that weights stream through, or none.
    streams: Vec<Buffer>,
    ports: Vec<Buffer>,
    state: Mutex<State>,
}

struct State {
    ferry: Ferry,
    /// By the id of the experts' gates.
    caches: BTreeMap<usize, ExpertCache>,
    traffic: Traffic,
}

impl Offload {
    pub fn new(share: &Share, compute: HostCompute, cpu: &Arc<CpuBackend>) -> Result<Arc<Self>> {
        let (backend, sizes) = (share.room.backend.clone(), share.offload);
        let allocate = |sizes: Vec<usize>| {
            let sizes = sizes.into_iter().filter(|&bytes| bytes > 0);
            Packing::new(sizes, backend.capabilities().max_buffer).allocate(|bytes| backend.allocate(bytes))
        };
        let cached = |experts: &Experts| sizes.cached_experts > 0 && share.hosts(experts.gate);
        let layers = Vec::from_iter(share.graph().mixtures().filter(cached));
        let slots = |experts: &Experts| experts.count.min(sizes.cached_experts);
        let memories = allocate(layers.iter().map(|it| slot_bytes(it, slots(it))).collect())?;
        let caches = layers.iter().zip(memories).map(|(it, memory)| (it.gate.id, ExpertCache::new(memory, slots(it))));
        let state = State { ferry: Ferry::new(backend.clone()), caches: caches.collect(), traffic: Traffic::default() };
        Ok(Arc::new(Self {
            cpu: cpu.clone(),
            hosted: share.on_host.iter().map(|weight| weight.id).collect(),
            decodes_on_cpu: compute == HostCompute::Cpu,
            said_cpu_steps_in: Once::new(),
            streams: allocate(vec![sizes.stream_bytes; 2])?,
            ports: allocate(vec![sizes.port_bytes; PORTS])?,
            state: Mutex::new(state),
            backend,
        }))
    }

    /// Like [`Backend::compile`], for weights that may be anywhere.
    pub fn compile(self: &Arc<Self>, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>> {
        let ways = segments::ways(graph, |op, block_bytes| self.way(op, block_bytes, bindings), &self.hosted);
        let multiplies_on_cpu = graph
            .nodes()
            .iter()
            .zip(&ways)
            .any(|(node, &way)| way == Way::Cpu && matches!(node.op, Op::MatMul { .. } | Op::Mixture { .. }));
        if multiplies_on_cpu && !self.decodes_on_cpu {
            let name = &self.backend.capabilities().name;
            self.said_cpu_steps_in.call_once(|| {
                tracing::warn!("the CPU computes with some weights in RAM, which {name} can neither import nor stream");
            });
        }
        let crosses_bus = !self.backend.capabilities().unified_memory;
        let hosts_any = graph.weights().iter().any(|weight| self.hosted.contains(&weight.id));
        if ways.iter().all(|&way| way == Way::Direct) && !(hosts_any && crosses_bus) {
            return self.backend.compile(graph, bindings);
        }
        Ok(Box::new(program::OffloadProgram::compile(self, graph, bindings, &ways)?))
    }

    pub fn traffic(&self) -> Traffic {
        let state = self.state.lock();
        Traffic { uploaded_bytes: state.traffic.uploaded_bytes + state.ferry.carried, ..state.traffic }
    }

    /// Whether prompts stream weights, which costs the same however many tokens share a step.
    pub fn streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// For an operation with weights in host memory, in a block that has `block_bytes` of them.
    fn way(&self, op: &Op, block_bytes: usize, bindings: &Bindings) -> Way {
        let shards = |id| bindings.weights.get(&id).into_iter().flatten();
        let pinned = op.weights().iter().all(|weight| shards(weight.id).all(|shard| shard.buffer.is_pinned()));
        let decoding = bindings.tokens <= DECODING;
        if pinned && self.backend.capabilities().unified_memory {
            return if decoding && self.decodes_on_cpu && !matches!(op, Op::Embed { .. }) {
                Way::Cpu
            } else {
                Way::Direct
            };
        }
        let in_place = if pinned { Way::Direct } else { Way::Cpu };
        let Some(stream) = self.streams.first() else {
            let prefers_cpu = decoding && self.decodes_on_cpu && !matches!(op, Op::Embed { .. });
            return if prefers_cpu { Way::Cpu } else { in_place };
        };
        match op {
            Op::Embed { .. } => in_place,
            Op::Mixture { experts, .. } if !decoding || self.state.lock().caches.contains_key(&experts.gate.id) => {
                Way::Routed
            }
            _ if decoding && self.decodes_on_cpu => Way::Cpu,
            Op::Mixture { experts, .. } if !pinned || shards(experts.gate.id).count() > MOST_SHARDS_IN_PLACE => {
                Way::Routed
            }
            _ if (decoding && pinned) || block_bytes > stream.len() => in_place,
            _ => Way::Streamed,
        }
    }

    fn compile_on_cpu(&self, graph: &Graph, bindings: Bindings) -> Result<Box<dyn Program>> {
        let scratch = self.cpu.allocate(self.cpu.scratch_bytes(graph, bindings.tokens))?;
        self.cpu.compile(graph, &Bindings { scratch, ..bindings })
    }
}
