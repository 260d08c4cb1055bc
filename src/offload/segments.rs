//! Decides where a graph is cut.

use std::{collections::BTreeSet, ops::Range};

use super::Way;
use crate::{
    backend::BUFFER_ALIGNMENT,
    graph::{Graph, Op},
};

/// Consecutive nodes that run as one program.
pub(super) struct Segment {
    pub nodes: Range<usize>,
    /// `Streamed` if any of them is.
    pub way: Way,
}

/// The halves of each layer. Only the residual stream is alive between them.
fn blocks(graph: &Graph) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    graph.nodes().split_inclusive(|node| matches!(node.op, Op::Add { .. })).map(move |block| {
        start += block.len();
        start - block.len()..start
    })
}

/// Each node's way. `way` is asked about those with `hosted` weights, and told what their block's take.
pub(super) fn ways(graph: &Graph, way: impl Fn(&Op, usize) -> Way, hosted: &BTreeSet<usize>) -> Vec<Way> {
    let mut ways = Vec::new();
    for block in blocks(graph) {
        let nodes = &graph.nodes()[block];
        let matrices = nodes.iter().filter(|node| matches!(node.op, Op::MatMul { .. })).flat_map(|it| it.op.weights());
        let bytes =
            matrices.filter(|it| hosted.contains(&it.id)).map(|it| it.bytes().next_multiple_of(BUFFER_ALIGNMENT));
        let bytes = bytes.sum();
        for node in nodes {
            let follows_cpu = || node.op.inputs().iter().all(|input| ways[input.index()] == Way::Cpu);
            ways.push(match node.op {
                Op::Gated { .. } | Op::Scale { .. } | Op::TopK { .. } if follows_cpu() => Way::Cpu,
                ref op if op.weights().iter().any(|weight| hosted.contains(&weight.id)) => way(op, bytes),
                _ => Way::Direct,
            });
        }
    }
    ways
}

/// A segment streams at most one block, and a routed mixture stands alone.
pub(super) fn segments(graph: &Graph, ways: &[Way]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for block in blocks(graph) {
        let mut wants_a_stream = ways[block.clone()].contains(&Way::Streamed);
        for node in block {
            let way = ways[node];
            let joins = |last: &&mut Segment| match (last.way, way) {
                (Way::Streamed, _) if wants_a_stream => false,
                (Way::Direct | Way::Streamed, Way::Direct | Way::Streamed) | (Way::Cpu, Way::Cpu) => true,
                _ => false,
            };
            match segments.last_mut().filter(joins) {
                Some(last) if way == Way::Streamed => (last.nodes.end, last.way) = (node + 1, way),
                Some(last) => last.nodes.end = node + 1,
                None => segments.push(Segment { nodes: node..node + 1, way }),
            }
            wants_a_stream = false;
        }
    }
    segments
}
