//! Compiles the segments of a cut graph in order, and finds buffers for the values that pass between them.

use std::collections::BTreeMap;

use super::{
    Offload, WeightAccess,
    experts::{MixtureBuffers, Routed},
    is_rarely_used,
    program::Task,
    segments::{Segment, segments},
};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Shard, Transfer, cut_rows},
    graph::{Graph, RowSource, Value, WeightUse},
};

pub(super) fn tasks(
    offload: &Offload,
    graph: &Graph,
    bindings: &Bindings,
    span_rows: &[usize],
    accesses: &[WeightAccess],
) -> Result<Vec<Task>> {
    let mut readers = vec![Vec::new(); accesses.len()];
    let mut located = BTreeMap::new();
    for value in graph.values() {
        graph.node(value).op.inputs().into_iter().for_each(|input| readers[input.index()].push(value));
        if let RowSource::Input(slot) = graph.describe(value).rows {
            located.insert(value, Vec::from_iter(bindings.inputs.get(slot).cloned()));
        }
    }
    let unused = |buffer: &Buffer| SegmentBuffer { buffer: buffer.clone(), is_on_host: false, busy_until: 0 };
    let buffers = offload.segment_buffers.iter().map(unused).collect();
    let mut compiler =
        SegmentCompiler { offload, graph, bindings, span_rows, accesses, readers, located, buffers, streamed: 0 };
    let mut tasks = Vec::new();
    for segment in segments(graph, accesses) {
        tasks.extend(compiler.task(&segment)?);
    }
    // The parts of a mixture's result are added up by whatever reads it. Here nothing does.
    let unwritten = graph.outputs().iter().copied().filter(|value| accesses[value.index()] == WeightAccess::Routed);
    tasks.extend(compiler.program(&Vec::from_iter(unwritten), WeightAccess::Direct, accesses.len())?);
    Ok(tasks)
}

/// Holds a value between the segment that computes it and those that read it.
struct SegmentBuffer {
    buffer: Buffer,
    is_on_host: bool,
    /// The first node that no longer needs it.
    busy_until: usize,
}

struct SegmentCompiler<'a> {
    offload: &'a Offload,
    graph: &'a Graph,
    bindings: &'a Bindings,
    span_rows: &'a [usize],
    accesses: &'a [WeightAccess],
    readers: Vec<Vec<Value>>,
    /// The parts of each value that has been computed.
    located: BTreeMap<Value, Vec<Buffer>>,
    buffers: Vec<SegmentBuffer>,
    streamed: usize,
}

impl SegmentCompiler<'_> {
    fn task(&mut self, Segment { nodes, access }: &Segment) -> Result<Option<Task>> {
        let first = Value(nodes.start);
        if let (WeightAccess::Routed, WeightUse::Experts { x, routes, experts }) =
            (access, self.graph.describe(first).weights)
        {
            let buffers = MixtureBuffers {
                x: self.located[&x][0].clone(),
                routes: self.located[&routes][0].clone(),
                picks: self.graph.picks(routes),
                is_decoding: is_rarely_used(self.graph, first, self.bindings.tokens),
                sum: self.buffer_for(first, false, nodes.start)?,
                cpu_sum: self.misses_go_to_cpu(first).then(|| self.buffer_for(first, true, nodes.start)).transpose()?,
            };
            let routed = Routed::compile(self.offload, experts, &buffers, self.bindings)?;
            self.located.insert(first, [buffers.sum].into_iter().chain(buffers.cpu_sum).collect());
            return Ok(Some(Task::Routed(Box::new(routed))));
        }
        let leaves = |value: &Value| {
            let read_later = self.readers[value.index()].iter().any(|reader| reader.index() >= nodes.end);
            let passes = !matches!(self.graph.describe(*value).rows, RowSource::Position | RowSource::Input(_));
            self.graph.outputs().contains(value) || (read_later && passes)
        };
        self.program(&Vec::from_iter(nodes.clone().map(Value).filter(leaves)), *access, nodes.start)
    }

    /// The task that computes `outputs`, if there are any, from what was located before node `now`.
    fn program(&mut self, outputs: &[Value], access: WeightAccess, now: usize) -> Result<Option<Task>> {
        if outputs.is_empty() {
            return Ok(None);
        }
        let (graph, sources) = self.graph.extract(outputs, |value| self.located.get(&value).map_or(0, Vec::len));
        let inputs = sources.iter().flat_map(|value| &self.located[value]).cloned().collect();
        let mut bindings = Bindings { inputs, outputs: Vec::new(), ..self.bindings.clone() };
        for &value in outputs {
            let buffer = match self.graph.outputs().iter().position(|&output| output == value) {
                Some(slot) => self.bindings.outputs[slot].clone(),
                None => self.buffer_for(value, access == WeightAccess::Cpu || self.host_reads(value), now)?,
            };
            self.located.insert(value, vec![buffer.clone()]);
            bindings.outputs.push(buffer);
        }
        if access == WeightAccess::Cpu {
            return Ok(Some(Task::Cpu(self.offload.compile_on_cpu(&graph, bindings)?)));
        }
        let uploads = if access == WeightAccess::Streamed { self.stream(&graph, &mut bindings)? } else { Vec::new() };
        Ok(Some(Task::Device(self.offload.compiler.compile(&graph, &bindings, self.span_rows)?, uploads)))
    }

    /// Binds the streamed weights of `piece` to the next stream, and returns the copies that fill it.
    fn stream(&mut self, piece: &Graph, bindings: &mut Bindings) -> Result<Vec<Transfer>> {
        let stream = &self.offload.streams[self.streamed % 2];
        let limit = self.offload.backend.capabilities().max_shard();
        self.streamed += 1;
        let ours = piece.weights();
        let grains = piece.grains();
        let streamed =
            self.graph.nodes().iter().zip(self.accesses).filter(|(_, access)| **access == WeightAccess::Streamed);
        let mut uploads = Vec::new();
        let mut used = 0;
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

    fn misses_go_to_cpu(&self, mixture: Value) -> bool {
        self.offload.decodes_on_cpu && is_rarely_used(self.graph, mixture, self.bindings.tokens)
    }

    fn host_reads(&self, value: Value) -> bool {
        self.readers[value.index()].iter().any(|&reader| {
            match (self.accesses[reader.index()], self.graph.describe(reader).weights) {
                (WeightAccess::Routed, WeightUse::Experts { routes, .. }) => {
                    routes == value || self.misses_go_to_cpu(reader)
                }
                (access, _) => access == WeightAccess::Cpu,
            }
        })
    }

    /// A buffer for `value` that nothing from node `now` on needs. Host memory serves if the device has none left.
    fn buffer_for(&mut self, value: Value, on_host: bool, now: usize) -> Result<Buffer> {
        let bytes = 4 * self.bindings.tokens * self.graph.width(value);
        let busy_until = self.readers[value.index()].last().map_or(usize::MAX, |reader| reader.index() + 1);
        let suits =
            |it: &&mut SegmentBuffer| it.busy_until <= now && it.buffer.len() >= bytes && (it.is_on_host || !on_host);
        if let Some(free) = self.buffers.iter_mut().find(suits) {
            free.busy_until = busy_until;
            return Ok(free.buffer.clone());
        }
        let buffer = self.offload.backend.allocate_host(bytes)?;
        self.buffers.push(SegmentBuffer { buffer: buffer.clone(), is_on_host: true, busy_until });
        Ok(buffer)
    }
}
