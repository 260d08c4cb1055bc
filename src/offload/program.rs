//! The segments of a cut graph, run as one program.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    DECODING, Offload, State, Way,
    experts::{Ports, Routed},
    segments::{Segment, segments},
};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Pending, Program, Shard, Step, Transfer},
    graph::{Graph, Op, Value},
    plan::cut_rows,
};

enum Task {
    /// On the device, after its uploads.
    Device(Box<dyn Program>, Vec<Transfer>),
    Cpu(Box<dyn Program>),
    Routed(Box<Routed>),
}

impl Task {
    fn uploads(&self) -> &[Transfer] {
        if let Self::Device(_, uploads) = self { uploads } else { &[] }
    }

    fn wait(&mut self) -> Result<()> {
        match self {
            Self::Device(program, _) | Self::Cpu(program) => program.wait(),
            Self::Routed(routed) => routed.wait(),
        }
    }
}

/// Its `submit` returns when the step is done, since the host takes part throughout.
pub(super) struct OffloadProgram {
    tasks: Vec<Task>,
    /// Bytes of weights in host memory that the device reads in place in one step.
    read_in_place: usize,
    offload: Arc<Offload>,
}

impl OffloadProgram {
    pub fn compile(offload: &Arc<Offload>, graph: &Graph, bindings: &Bindings, ways: &[Way]) -> Result<Self> {
        let mut readers = vec![Vec::new(); ways.len()];
        for value in graph.values() {
            graph.node(value).op.inputs().into_iter().for_each(|input| readers[input.index()].push(value));
        }
        let inputs = graph.values().filter_map(|value| match graph.node(value).op {
            Op::Input { slot } => Some((value, Vec::from_iter(bindings.inputs.get(slot).cloned()))),
            _ => None,
        });
        let (located, ports) = (inputs.collect(), offload.ports.iter().map(|port| (port.clone(), false, 0)).collect());
        let mut cutter = Cutter { offload, graph, bindings, ways, readers, located, ports, streamed: 0 };
        let mut tasks = Vec::new();
        for segment in segments(graph, ways) {
            tasks.extend(cutter.task(&segment)?);
        }
        // The parts of a mixture's result are added up by whatever reads it. Here nothing does.
        let unwritten = graph.outputs().iter().copied().filter(|value| ways[value.index()] == Way::Routed);
        tasks.extend(cutter.program(&Vec::from_iter(unwritten), Way::Direct, ways.len())?);

        let direct = graph.nodes().iter().zip(ways).filter(|(_, way)| **way == Way::Direct).map(|(node, _)| &node.op);
        let read =
            direct.filter(|op| op.weights().iter().any(|it| offload.hosted.contains(&it.id))).map(|op| match *op {
                Op::Mixture { routes, experts, .. } => {
                    let picks = bindings.tokens * graph.width(routes) / 2;
                    picks.min(experts.total) * experts.bytes_each() * experts.count / experts.total
                }
                Op::MatMul { weight, .. } => weight.bytes(),
                _ => 0,
            });
        Ok(Self { tasks, read_in_place: read.sum(), offload: offload.clone() })
    }

    fn run(&mut self, step: Step<'_>, state: &mut State) -> Result<()> {
        state.traffic.uploaded_bytes += self.read_in_place;
        let (mut waited, mut sent) = (0, None);
        for index in 0..self.tasks.len() {
            let (earlier, rest) = self.tasks.split_at_mut(index);
            let Some((task, later)) = rest.split_first_mut() else { break };
            let mut wait_for_earlier =
                || earlier[std::mem::replace(&mut waited, index)..].iter_mut().try_for_each(Task::wait);
            match task {
                Task::Device(program, uploads) => {
                    if !uploads.is_empty() {
                        if sent != Some(index) {
                            wait_for_earlier().and_then(|()| state.ferry.send(uploads))?;
                        }
                        state.ferry.finish()?;
                    }
                    program.submit(step)?;
                    // The next weights cross the bus meanwhile, into the stream that this task does not use.
                    if let Some(next) = later.first().map(Task::uploads).filter(|next| !next.is_empty()) {
                        wait_for_earlier().and_then(|()| state.ferry.send(next))?;
                        sent = Some(index + 1);
                    }
                }
                Task::Cpu(program) => {
                    wait_for_earlier().and_then(|()| program.submit(step)).and_then(|()| program.wait())?
                }
                Task::Routed(routed) => {
                    wait_for_earlier().and_then(|()| state.ferry.finish())?;
                    routed.run(state)?;
                }
            }
        }
        Ok(())
    }
}

impl Pending for OffloadProgram {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Program for OffloadProgram {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        let offload = self.offload.clone();
        let state = &mut *offload.state.lock();
        let ran = self.run(step, state);
        // Other programs use the same streams and ports, so nothing may be left running, even after an error.
        let outcome = self.tasks.iter_mut().map(Task::wait).fold(ran, Result::and).and(state.ferry.finish());
        // A copy into a cache may be what failed.
        outcome.inspect_err(|_| state.caches.values_mut().for_each(|cache| cache.clear()))
    }
}

/// Compiles segments in order, and finds buffers for the values that pass between them.
struct Cutter<'a> {
    offload: &'a Offload,
    graph: &'a Graph,
    bindings: &'a Bindings,
    ways: &'a [Way],
    readers: Vec<Vec<Value>>,
    /// The parts of each value that has been computed.
    located: BTreeMap<Value, Vec<Buffer>>,
    /// Each with whether the host reaches it, and the first node that no longer needs it.
    ports: Vec<(Buffer, bool, usize)>,
    streamed: usize,
}

impl Cutter<'_> {
    fn task(&mut self, Segment { nodes, way }: &Segment) -> Result<Option<Task>> {
        let first = Value(nodes.start);
        if let (Way::Routed, &Op::Mixture { x, routes, experts }) = (way, &self.graph.node(first).op) {
            let sum = self.port(first, false, nodes.start)?;
            let cpu_sum = self.misses_go_to_cpu().then(|| self.port(first, true, nodes.start)).transpose()?;
            let [x, located_routes] = [x, routes].map(|value| self.located[&value][0].clone());
            let ports = Ports { x, routes: located_routes, picks: self.graph.width(routes) / 2, sum, cpu_sum };
            let routed = Routed::compile(self.offload, experts, &ports, self.bindings)?;
            self.located.insert(first, [ports.sum].into_iter().chain(ports.cpu_sum).collect());
            return Ok(Some(Task::Routed(Box::new(routed))));
        }
        let leaves = |value: &Value| {
            let read_later = self.readers[value.index()].iter().any(|reader| reader.index() >= nodes.end);
            let passes = !matches!(self.graph.node(*value).op, Op::Angles { .. } | Op::Input { .. });
            self.graph.outputs().contains(value) || (read_later && passes)
        };
        self.program(&Vec::from_iter(nodes.clone().map(Value).filter(leaves)), *way, nodes.start)
    }

    /// The task that computes `outputs`, if there are any, from what was located before node `now`.
    fn program(&mut self, outputs: &[Value], way: Way, now: usize) -> Result<Option<Task>> {
        if outputs.is_empty() {
            return Ok(None);
        }
        let (graph, sources) = self.graph.extract(outputs, |value| self.located.get(&value).map_or(0, Vec::len));
        let inputs = sources.iter().flat_map(|value| &self.located[value]).cloned().collect();
        let mut bindings = Bindings { inputs, outputs: Vec::new(), ..self.bindings.clone() };
        for &value in outputs {
            let buffer = match self.graph.outputs().iter().position(|&output| output == value) {
                Some(slot) => self.bindings.outputs[slot].clone(),
                None => self.port(value, way == Way::Cpu || self.host_reads(value), now)?,
            };
            self.located.insert(value, vec![buffer.clone()]);
            bindings.outputs.push(buffer);
        }
        if way == Way::Cpu {
            return Ok(Some(Task::Cpu(self.offload.compile_on_cpu(&graph, bindings)?)));
        }
        let uploads = if way == Way::Streamed { self.stream(&graph, &mut bindings)? } else { Vec::new() };
        Ok(Some(Task::Device(self.offload.backend.compile(&graph, &bindings)?, uploads)))
    }

    /// Binds the streamed weights of `piece` to the next stream, and returns the copies that fill it.
    fn stream(&mut self, piece: &Graph, bindings: &mut Bindings) -> Result<Vec<Transfer>> {
        let (stream, limit) =
            (&self.offload.streams[self.streamed % 2], self.offload.backend.capabilities().max_shard());
        self.streamed += 1;
        let (ours, grains) = (piece.weights(), piece.grains());
        let streamed = self.graph.nodes().iter().zip(self.ways).filter(|(_, way)| **way == Way::Streamed);
        let (mut uploads, mut used) = (Vec::new(), 0);
        for weight in streamed.flat_map(|(node, _)| node.op.weights()).filter(|weight| ours.contains(weight)) {
            let part = |rows: &std::ops::Range<usize>| {
                stream.slice(used + rows.start * weight.row_bytes(), rows.len() * weight.row_bytes())
            };
            for Shard { rows, buffer } in &self.bindings.weights[&weight.id] {
                uploads.push(Transfer::new(buffer.clone(), &part(rows)?)?);
            }
            let cuts = cut_rows(weight, 0..weight.rows, grains.of(weight), limit);
            let shards = cuts.map(|rows| Ok(Shard::new(rows.clone(), part(&rows)?)));
            bindings.weights.insert(weight.id, shards.collect::<Result<_>>()?);
            used += weight.bytes().next_multiple_of(BUFFER_ALIGNMENT);
        }
        Ok(uploads)
    }

    fn misses_go_to_cpu(&self) -> bool {
        self.offload.decodes_on_cpu && self.bindings.tokens <= DECODING
    }

    fn host_reads(&self, value: Value) -> bool {
        self.readers[value.index()].iter().any(|&reader| {
            match (self.ways[reader.index()], &self.graph.node(reader).op) {
                (Way::Routed, Op::Mixture { routes, .. }) => *routes == value || self.misses_go_to_cpu(),
                (way, _) => way == Way::Cpu,
            }
        })
    }

    /// A buffer for `value` that nothing from node `now` on needs. Host memory serves if the device
    /// has no port left.
    fn port(&mut self, value: Value, on_host: bool, now: usize) -> Result<Buffer> {
        let bytes = 4 * self.bindings.tokens * self.graph.width(value);
        let until = self.readers[value.index()].last().map_or(usize::MAX, |reader| reader.index() + 1);
        let suits = |(port, host, busy): &&mut (Buffer, bool, usize)| {
            *busy <= now && port.len() >= bytes && (*host || !on_host)
        };
        if let Some((port, _, busy)) = self.ports.iter_mut().find(suits) {
            *busy = until;
            return Ok(port.clone());
        }
        let port = self.offload.backend.allocate_host(bytes)?;
        self.ports.push((port.clone(), true, until));
        Ok(port)
    }
}
