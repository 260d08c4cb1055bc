//! Decides where a graph is cut.

use std::ops::Range;

use super::access::WeightAccess;
use crate::graph::{Graph, Value};

/// Consecutive nodes that run as one program.
pub(super) struct Segment {
    pub nodes: Range<usize>,
    /// `Streamed` if any of them is.
    pub access: WeightAccess,
    /// Whether the device runs it while the CPU runs the segment before.
    pub is_beside_cpu: bool,
}

/// A segment streams at most one block, and a routed mixture stands alone.
pub(super) fn segments(graph: &Graph, accesses: &[WeightAccess]) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for block in graph.blocks() {
        let mut wants_a_stream = accesses[block.clone()].contains(&WeightAccess::Streamed);
        let mut node = block.start;
        while node < block.end {
            let access = accesses[node];
            let after_cpu = segments.last().filter(|last| last.access == WeightAccess::Cpu);
            if let Some(nodes) = after_cpu.and_then(|cpu| beside(graph, accesses, cpu, block.end)) {
                node = nodes.end;
                segments.push(Segment { nodes, access: WeightAccess::Direct, is_beside_cpu: true });
                continue;
            }
            let joins = |last: &&mut Segment| match (last.access, access) {
                _ if last.is_beside_cpu => false,
                (WeightAccess::Streamed, _) if wants_a_stream => false,
                (WeightAccess::Direct | WeightAccess::Streamed, WeightAccess::Direct | WeightAccess::Streamed)
                | (WeightAccess::Cpu, WeightAccess::Cpu) => true,
                _ => false,
            };
            match segments.last_mut().filter(joins) {
                Some(last) if access == WeightAccess::Streamed => (last.nodes.end, last.access) = (node + 1, access),
                Some(last) => last.nodes.end = node + 1,
                None => segments.push(Segment { nodes: node..node + 1, access, is_beside_cpu: false }),
            }
            wants_a_stream = false;
            node += 1;
        }
    }
    segments
}

/// The nodes after `cpu`, up to `end` at most, that need nothing of it. `None` unless they have a product.
fn beside(graph: &Graph, accesses: &[WeightAccess], cpu: &Segment, end: usize) -> Option<Range<usize>> {
    let waiting = graph.waiting_for(Value(cpu.nodes.start)..Value(cpu.nodes.end), end);
    let is_free = |&node: &usize| accesses[node] == WeightAccess::Direct && !waiting.contains(&Value(node));
    let nodes = cpu.nodes.end..cpu.nodes.end + (cpu.nodes.end..end).take_while(is_free).count();
    nodes.clone().any(|node| !graph.factors(Value(node)).is_empty()).then_some(nodes)
}
