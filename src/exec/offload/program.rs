//! Compiles a graph whose weights may be anywhere into tasks for the device and the host.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Leg, Offload,
    access::{Occasion, WeightAccess, is_rarely_used},
    caches::RouteLog,
    routed::Routed,
    segment_compiler,
    streaming::StreamedWeight,
};
use crate::{
    Result,
    backend::{Batch, BatchProgram, Bindings, Pending, Program},
    graph::{CachedExperts, Graph, Value, WeightUse},
    plan::Packing,
};

pub(super) enum Task {
    Device(DeviceTask),
    Cpu(Box<dyn Program>),
    Routed(Box<Routed>),
}

pub(super) struct DeviceTask {
    pub program: Box<dyn BatchProgram>,
    pub stream: Option<Stream>,
    /// Whether it runs while the CPU has the task before.
    pub is_beside_cpu: bool,
}

/// What a task needs in one of the two streams.
pub(super) struct Stream {
    pub number: usize,
    pub weights: Vec<StreamedWeight>,
}

/// Where the host has a part in a step, `submit` returns only when that is done.
pub(in crate::exec) struct OffloadProgram {
    pub(super) tasks: Vec<Task>,
    pub(super) logs: Vec<RouteLog>,
    /// Bytes of weights in host memory that the device reads in place in one step, but for the misses of caches.
    pub(super) read_in_place: usize,
    offload: Arc<Offload>,
}

impl Offload {
    /// Which of its two programs a graph with caches should use now.
    pub fn misses_on_cpu(&self) -> bool {
        self.misses_on_cpu.load(Relaxed)
    }

    /// Like [`Compiler::compile`](crate::exec::compiler::Compiler::compile), for weights that may be anywhere.
    pub fn compile(
        self: &Arc<Self>,
        graph: &Graph,
        bindings: &Bindings,
        span_rows: &[usize],
        misses_on_cpu: bool,
    ) -> Result<OffloadProgram> {
        let cached = |gate: usize| self.cached(gate).map(|copies| self.backend.supports_op(&copies.operation()));
        let occasion = Occasion { offload: self, bindings, misses_on_cpu, cached: &cached };
        let graph = self.rewritten(graph, &occasion);
        let accesses = occasion.accesses(&graph);
        self.warn_if_cpu_steps_in(&graph, &accesses, misses_on_cpu);

        let mut bindings = bindings.clone();
        self.state.lock().caches.bind(&mut bindings);
        let (routes, logs): (Vec<_>, Vec<_>) = self.route_logs(&graph, &accesses, bindings.tokens)?.into_iter().unzip();
        bindings.outputs.extend(logs.iter().map(|log: &RouteLog| log.routes.clone()));
        let graph = graph.with_outputs(routes);
        let tasks = if accesses.iter().all(|&access| access == WeightAccess::Direct) {
            let program = self.compiler.compile(&graph, &bindings, span_rows)?;
            vec![Task::Device(DeviceTask { program, stream: None, is_beside_cpu: false })]
        } else {
            segment_compiler::tasks(self, &graph, &bindings, span_rows, &accesses)?
        };
        let read_in_place = self.read_in_place(&graph, &accesses, bindings.tokens);
        Ok(OffloadProgram { tasks, logs, read_in_place, offload: self.clone() })
    }

    fn cached(&self, gate: usize) -> Option<CachedExperts> {
        self.state.lock().caches.layers.get(&gate).map(|layer| layer.copies)
    }

    /// In which the device looks into its caches itself, and has work while the CPU computes.
    fn rewritten(&self, graph: &Graph, occasion: &Occasion<'_>) -> Graph {
        let accesses = occasion.accesses(graph);
        let graph = graph.reading_caches(|value| match (graph.describe(value).weights, accesses[value.index()]) {
            (WeightUse::Experts { experts, .. }, WeightAccess::Direct | WeightAccess::Cpu) => {
                self.cached(experts.gate.id).filter(|copies| self.backend.supports_op(&copies.operation()))
            }
            _ => None,
        });
        let accesses = occasion.accesses(&graph);
        graph.starting_early(|value| {
            accesses[value.index()] == WeightAccess::Cpu
                && matches!(graph.describe(value).weights, WeightUse::Experts { .. })
        })
    }

    fn warn_if_cpu_steps_in(&self, graph: &Graph, accesses: &[WeightAccess], misses_on_cpu: bool) {
        let multiplies_on_cpu =
            graph.values().any(|it| accesses[it.index()] == WeightAccess::Cpu && !graph.factors(it).is_empty());
        if multiplies_on_cpu && !self.choice.is_cpu() && !misses_on_cpu {
            let name = &self.backend.capabilities().name;
            self.said_cpu_steps_in.call_once(|| {
                tracing::warn!("the CPU computes with some weights in RAM, which {name} can neither import nor stream");
            });
        }
    }

    /// The routes of each mixture that uses a cache, and host memory for them.
    fn route_logs(&self, graph: &Graph, accesses: &[WeightAccess], tokens: usize) -> Result<Vec<(Value, RouteLog)>> {
        let mixtures = Vec::from_iter(graph.values().filter_map(|value| {
            let WeightUse::Experts { routes, experts, .. } = graph.describe(value).weights else { return None };
            let copies = self.cached(experts.gate.id)?;
            let is_left_to_cpu =
                accesses[value.index()] == WeightAccess::Cpu && !self.backend.supports_op(&copies.operation());
            (!is_left_to_cpu).then_some((value, routes, experts.gate.id))
        }));
        let sizes = mixtures.iter().map(|&(_, routes, _)| 4 * tokens * graph.width(routes));
        let buffers = Packing::new(sizes, self.backend.capabilities().max_buffer)
            .allocate(|bytes| self.backend.allocate_host(bytes))?;
        let logs = mixtures.into_iter().zip(buffers).map(|((value, routes, layer), buffer)| {
            let log = RouteLog {
                layer,
                routes: buffer,
                picks: graph.picks(routes),
                is_decoding: is_rarely_used(graph, value, tokens),
                reads_in_place: accesses[value.index()] == WeightAccess::Direct,
            };
            (routes, log)
        });
        Ok(logs.collect())
    }

    fn read_in_place(&self, graph: &Graph, accesses: &[WeightAccess], tokens: usize) -> usize {
        let crosses_bus = |value: &Value| {
            let is_hosted = graph.factors(*value).iter().any(|weight| self.hosted.contains(&weight.id));
            is_hosted && accesses[value.index()] == WeightAccess::Direct && !self.backend.capabilities().unified_memory
        };
        let read = graph.values().filter(crosses_bus).map(|value| match graph.describe(value).weights {
            WeightUse::Experts { experts, .. } if self.cached(experts.gate.id).is_some() => 0,
            WeightUse::Experts { routes, experts, .. } => {
                let picks = tokens * graph.picks(routes);
                picks.min(experts.total) * experts.bytes_each() * experts.count / experts.total
            }
            WeightUse::Matrix(weight) => weight.bytes(),
            WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable => 0,
        });
        read.sum()
    }
}

impl OffloadProgram {
    /// Its only program, if the host has no part in a step.
    fn plain(&mut self) -> Option<&mut dyn BatchProgram> {
        match (&mut self.tasks[..], &self.logs[..]) {
            ([Task::Device(DeviceTask { program, stream: None, .. })], []) => Some(&mut **program),
            _ => None,
        }
    }
}

impl Pending for OffloadProgram {
    fn wait(&mut self) -> Result<()> {
        self.plain().map_or(Ok(()), |program| program.wait())
    }
}

impl BatchProgram for OffloadProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let offload = self.offload.clone();
        let read_in_place = self.read_in_place;
        let Some(program) = self.plain() else { return offload.run(vec![Leg::Step(self, batch)], &|_| Ok(())) };
        if read_in_place > 0 {
            offload.state.lock().traffic.uploaded_bytes += read_in_place;
        }
        program.submit(batch)
    }
}
