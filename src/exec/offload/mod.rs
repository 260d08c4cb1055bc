//! Runs graphs some of whose weights are in host memory.
//!
//! Each node gets a way to its weights (`access`), and the graph is cut (`segments`) wherever the bus or the CPU
//! steps in. The pieces (`program`) go to the device together (`run`). Experts are cached on it (`caches`).

mod access;
mod cache;
mod caches;
mod choice;
mod in_order;
mod program;
mod routed;
mod run;
mod segment_compiler;
mod segments;
mod streaming;
mod uploader;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{AddAssign, Sub},
    sync::{Arc, Once, atomic::AtomicBool},
};

pub(crate) use access::FEW_USES;
use parking_lot::Mutex;
pub(super) use program::OffloadProgram;
pub(super) use run::Leg;

use self::{caches::ExpertCaches, choice::Chooser, uploader::Uploader};
use super::compiler::Compiler;
use crate::{
    Result,
    backend::{Backend, Bindings, Buffer, Program, Timeline, cpu::CpuBackend},
    graph::Graph,
    load::Weights,
    plan::{DevicePlacement, Packing, SEGMENT_BUFFERS},
    tune::HostChoice,
};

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

/// One executor's means of running weights in host memory on one device. All its sequences share them.
pub(super) struct Offload {
    backend: Arc<dyn Backend>,
    compiler: Compiler,
    cpu: Arc<dyn Backend>,
    hosted: BTreeSet<usize>,
    choice: HostChoice,
    /// Whether the CPU computes the experts that a cache misses. It may change from token to token.
    misses_on_cpu: AtomicBool,
    said_cpu_steps_in: Once,
    /// The two buffers that weights stream through, or none.
    streams: Vec<Buffer>,
    /// Which of them each block takes. Those with weights in host memory take turns.
    stream_of_block: BTreeMap<usize, usize>,
    segment_buffers: Vec<Buffer>,
    state: Mutex<State>,
}

struct State {
    timeline: Option<Box<dyn Timeline>>,
    /// For the copies that no timeline makes.
    uploader: Uploader,
    caches: ExpertCaches,
    chooser: Option<Chooser>,
    traffic: Traffic,
}

impl Offload {
    pub fn new(
        placed: &DevicePlacement,
        compiler: Compiler,
        weights: &Weights,
        choice: HostChoice,
        cpu: &Arc<CpuBackend>,
    ) -> Result<Arc<Self>> {
        let backend = compiler.backend.clone();
        let sizes = placed.offload;
        let allocate = |sizes: Vec<usize>| {
            let sizes = sizes.into_iter().filter(|&bytes| bytes > 0);
            Packing::new(sizes, backend.capabilities().max_buffer).allocate(|bytes| backend.allocate(bytes))
        };
        let graph = placed.graph();
        let has_hosted_factor = |&value: &_| graph.factors(value).iter().any(|&weight| placed.hosts(weight));
        let blocks = BTreeSet::from_iter(graph.values().filter(has_hosted_factor).map(|it| graph.node(it).block));
        let state = State {
            timeline: backend.new_timeline()?,
            uploader: Uploader::new(backend.clone()),
            caches: ExpertCaches::new(placed, weights)?,
            chooser: choice.speeds.map(Chooser::new),
            traffic: Traffic::default(),
        };
        Ok(Arc::new(Self {
            cpu: cpu.clone(),
            hosted: placed.on_host.iter().map(|weight| weight.id).collect(),
            choice,
            misses_on_cpu: AtomicBool::new(choice.is_cpu()),
            said_cpu_steps_in: Once::new(),
            streams: allocate(vec![sizes.stream_bytes; 2])?,
            stream_of_block: blocks.into_iter().zip([0, 1].into_iter().cycle()).collect(),
            segment_buffers: allocate(vec![sizes.segment_buffer_bytes; SEGMENT_BUFFERS])?,
            state: Mutex::new(state),
            backend,
            compiler,
        }))
    }

    pub fn traffic(&self) -> Traffic {
        let state = self.state.lock();
        let carried = state.uploader.carried + state.caches.carried();
        Traffic { uploaded_bytes: state.traffic.uploaded_bytes + carried, ..state.traffic }
    }

    /// Whether prompts stream weights, which costs the same however many tokens share a step.
    pub fn streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// See [`Timeline::turn`].
    pub fn turn(&self) -> Option<Arc<Mutex<()>>> {
        self.state.lock().timeline.as_ref().map(|timeline| timeline.turn())
    }

    /// From now on, each program is submitted when its turn has come.
    pub fn give_up_timeline(&self) {
        self.state.lock().timeline = None;
    }

    fn compile_on_cpu(&self, graph: &Graph, bindings: Bindings) -> Result<Box<dyn Program>> {
        let scratch = self.cpu.allocate(self.cpu.scratch_bytes(graph, bindings.tokens))?;
        self.cpu.compile(graph, &Bindings { scratch, ..bindings })
    }
}
