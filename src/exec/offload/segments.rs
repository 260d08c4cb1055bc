//! Decides where a graph is cut.

use std::{collections::BTreeSet, ops::Range};

use super::WeightAccess;
use crate::{
    backend::BUFFER_ALIGNMENT,
    graph::{Graph, Value, WeightUse},
};

/// Consecutive nodes that run as one program.
pub(super) struct Segment {
    pub nodes: Range<usize>,
    /// `Streamed` if any of them is.
    pub access: WeightAccess,
}

/// The nodes of each block that `graph` has some of.
fn blocks(graph: &Graph) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    graph.nodes().chunk_by(|a, b| a.block == b.block).map(move |block| {
        start += block.len();
        start - block.len()..start
    })
}

/// How each node gets at its weights. `choose` is asked about those with `hosted` ones, and told how many bytes
/// of hosted matrices their block has.
pub(super) fn accesses(
    graph: &Graph,
    choose: impl Fn(Value, usize) -> WeightAccess,
    hosted: &BTreeSet<usize>,
) -> Vec<WeightAccess> {
    let hosted_bytes = |value: Value| match graph.describe(value).weights {
        WeightUse::Matrix(weight) if hosted.contains(&weight.id) => weight.bytes().next_multiple_of(BUFFER_ALIGNMENT),
        _ => 0,
    };
    let mut accesses = Vec::new();
    for block in blocks(graph) {
        let bytes = block.clone().map(Value).map(hosted_bytes).sum();
        for value in block.map(Value) {
            let op = &graph.node(value).op;
            let inputs_are_on_cpu = || op.inputs().iter().all(|input| accesses[input.index()] == WeightAccess::Cpu);
            accesses.push(if graph.describe(value).follows_inputs && inputs_are_on_cpu() {
                WeightAccess::Cpu
            } else if op.weights().iter().any(|weight| hosted.contains(&weight.id)) {
                choose(value, bytes)
            } else {
                WeightAccess::Direct
            });
        }
    }
    accesses
}

/// A segment streams at most one block, and a routed mixture stands alone.
pub(super) fn segments(graph: &Graph, accesses: &[WeightAccess]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for block in blocks(graph) {
        let mut wants_a_stream = accesses[block.clone()].contains(&WeightAccess::Streamed);
        for node in block {
            let access = accesses[node];
            let joins = |last: &&mut Segment| match (last.access, access) {
                (WeightAccess::Streamed, _) if wants_a_stream => false,
                (WeightAccess::Direct | WeightAccess::Streamed, WeightAccess::Direct | WeightAccess::Streamed)
                | (WeightAccess::Cpu, WeightAccess::Cpu) => true,
                _ => false,
            };
            match segments.last_mut().filter(joins) {
                Some(last) if access == WeightAccess::Streamed => (last.nodes.end, last.access) = (node + 1, access),
                Some(last) => last.nodes.end = node + 1,
                None => segments.push(Segment { nodes: node..node + 1, access }),
            }
            wants_a_stream = false;
        }
    }
    segments
}
