//! Compiles the segments of a cut graph in order, and finds buffers for the values that pass between them.

use std::collections::BTreeMap;

use super::{
    Offload,
    access::WeightAccess,
    program::{DeviceTask, Stream, Task},
    routed::{MixtureBuffers, Routed},
    segments::{Segment, segments},
    streaming::StreamedWeight,
};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Shard, cut_rows},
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
            located.extend(bindings.inputs.get(slot).map(|input| (value, input.clone())));
        }
    }
    let unused = |buffer: &Buffer| SegmentBuffer { buffer: buffer.clone(), is_on_host: false, busy_until: 0 };
    let buffers = offload.segment_buffers.iter().map(unused).collect();
    let mut compiler = SegmentCompiler { offload, graph, bindings, span_rows, accesses, readers, located, buffers };
    let mut tasks = Vec::new();
    let mut now = 0;
    for segment in segments(graph, accesses) {
        // The CPU still needs its buffers while the segment beside it runs.
        if !segment.is_beside_cpu {
            now = segment.nodes.start;
        }
        tasks.extend(compiler.task(&segment, now)?);
    }
    // A routed mixture adds its waves up in a buffer of its own.
    let unwritten = graph.outputs().iter().copied().filter(|value| accesses[value.index()] == WeightAccess::Routed);
    let end = Segment { nodes: accesses.len()..accesses.len(), access: WeightAccess::Direct, is_beside_cpu: false };
    tasks.extend(compiler.program(&Vec::from_iter(unwritten), &end, accesses.len())?);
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
    /// Each value that has been computed.
    located: BTreeMap<Value, Buffer>,
    buffers: Vec<SegmentBuffer>,
}

impl SegmentCompiler<'_> {
    /// Nothing before node `now` is still running when it starts.
    fn task(&mut self, segment: &Segment, now: usize) -> Result<Option<Task>> {
        let Segment { nodes, access, .. } = segment;
        let first = Value(nodes.start);
        if let (WeightAccess::Routed, WeightUse::Experts { x, routes, experts }) =
            (access, self.graph.describe(first).weights)
        {
            let buffers = MixtureBuffers {
                x: self.located[&x].clone(),
                routes: self.located[&routes].clone(),
                picks: self.graph.picks(routes),
                sum: self.buffer_for(first, false, now)?,
            };
            let routed = Routed::compile(self.offload, experts, &buffers, self.bindings)?;
            self.located.insert(first, buffers.sum);
            return Ok(Some(Task::Routed(Box::new(routed))));
        }
        let leaves = |value: &Value| {
            let read_later = self.readers[value.index()].iter().any(|reader| reader.index() >= nodes.end);
            let passes = !matches!(self.graph.describe(*value).rows, RowSource::Position | RowSource::Input(_));
            self.graph.outputs().contains(value) || (read_later && passes)
        };
        self.program(&Vec::from_iter(nodes.clone().map(Value).filter(leaves)), segment, now)
    }

    /// The task that computes `outputs`, if there are any, from what has been located.
    fn program(&mut self, outputs: &[Value], segment: &Segment, now: usize) -> Result<Option<Task>> {
        if outputs.is_empty() {
            return Ok(None);
        }
        let is_on_cpu = segment.access == WeightAccess::Cpu;
        let (graph, sources) = self.graph.extract(outputs, |value| usize::from(self.located.contains_key(&value)));
        let inputs = sources.iter().filter_map(|value| self.located.get(value)).cloned().collect();
        let mut bindings = Bindings { inputs, outputs: Vec::new(), ..self.bindings.clone() };
        for &value in outputs {
            let buffer = match self.graph.outputs().iter().position(|&output| output == value) {
                Some(slot) => self.bindings.outputs[slot].clone(),
                None => self.buffer_for(value, is_on_cpu || self.host_reads(value), now)?,
            };
            self.located.insert(value, buffer.clone());
            bindings.outputs.push(buffer);
        }
        if is_on_cpu {
            return Ok(Some(Task::Cpu(self.offload.compile_on_cpu(&graph, bindings)?)));
        }
        let stream = self.stream(segment, &graph, &mut bindings)?;
        let program = self.offload.compiler.compile(&graph, &bindings, self.span_rows)?;
        Ok(Some(Task::Device(DeviceTask { program, stream, is_beside_cpu: segment.is_beside_cpu })))
    }

    /// Binds the streamed weights of a segment, which `piece` computes, to their block's stream.
    fn stream(&self, segment: &Segment, piece: &Graph, bindings: &mut Bindings) -> Result<Option<Stream>> {
        let is_streamed = |value: &Value| self.accesses[value.index()] == WeightAccess::Streamed;
        let streamed = Vec::from_iter(segment.nodes.clone().map(Value).filter(is_streamed));
        let Some(&first) = streamed.first() else { return Ok(None) };
        let number = self.offload.stream_of_block[&self.graph.node(first).block];
        let limit = self.offload.backend.capabilities().max_shard();
        let grains = piece.grains();
        let mut weights = Vec::new();
        let mut used = 0;
        for value in streamed {
            let layer = match self.graph.describe(value).weights {
                WeightUse::Experts { experts, .. } => Some(experts.gate.id),
                _ => None,
            };
            for weight in self.graph.factors(value) {
                let target = self.offload.streams[number].slice(used, weight.bytes())?;
                let shards = cut_rows(weight, 0..weight.rows, grains.of(weight), limit).map(|rows| {
                    let part = target.slice(rows.start * weight.row_bytes(), rows.len() * weight.row_bytes())?;
                    Ok(Shard::new(rows, part))
                });
                bindings.weights.insert(weight.id, shards.collect::<Result<_>>()?);
                weights.push(StreamedWeight {
                    weight,
                    sources: self.bindings.weights[&weight.id].clone(),
                    target,
                    layer,
                });
                used += weight.bytes().next_multiple_of(BUFFER_ALIGNMENT);
            }
        }
        Ok(Some(Stream { number, weights }))
    }

    fn host_reads(&self, value: Value) -> bool {
        self.readers[value.index()].iter().any(|&reader| {
            match (self.accesses[reader.index()], self.graph.describe(reader).weights) {
                (WeightAccess::Routed, WeightUse::Experts { routes, .. }) => routes == value,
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
