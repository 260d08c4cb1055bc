//! Finds the inputs and outputs that kernels can use where they are. Each saves a copy and a barrier.

use std::collections::BTreeMap;

use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer},
    graph::{Graph, Op, Value},
    units::KIB,
};

/// A kernel's scattered writes cross a bus more slowly than a copy does, which shows beyond this size.
const MOST_WRITTEN_TO_HOST: usize = 64 * KIB;

pub(super) fn find(graph: &Graph, bindings: &Bindings) -> Result<BTreeMap<Value, Buffer>> {
    let readers = graph.readers();
    let rows_of = |value: Value, buffer: &Buffer| buffer.slice(0, 4 * bindings.tokens * graph.width(value));
    let is_aligned = |buffer: &Buffer| buffer.offset().is_multiple_of(BUFFER_ALIGNMENT);
    let sums = graph.nodes().iter().filter(|node| matches!(node.op, Op::Add { .. }));
    let terms = Vec::from_iter(sums.flat_map(|node| node.op.inputs()));

    let mut in_place = BTreeMap::new();
    let mut inputs = BTreeMap::new();
    for value in graph.values() {
        let Op::Input { slot } = graph.node(value).op else { continue };
        let input = rows_of(value, &bindings.inputs[slot])?;
        // A single sum reads each number once, even across a bus.
        let is_cheap = input.host().is_err() || readers[value.index()] == 1 && terms.contains(&value);
        // Outputs are written one after another, and one may be this memory.
        if is_cheap && is_aligned(&input) && !graph.outputs().contains(&value) {
            in_place.insert(value, input.clone());
        }
        inputs.insert(value, input);
    }
    for (&value, output) in graph.outputs().iter().zip(&bindings.outputs) {
        let output = rows_of(value, output)?;
        let is_cheap = output.host().is_err() || readers[value.index()] == 1 && output.len() <= MOST_WRITTEN_TO_HOST;
        let is_apart = !inputs.contains_key(&value) && !inputs.values().any(|input| is_same_memory(input, &output));
        if is_cheap && is_aligned(&output) && is_apart {
            in_place.entry(value).or_insert(output);
        }
    }
    Ok(in_place)
}

/// Host memory may have been imported twice.
fn is_same_memory(a: &Buffer, b: &Buffer) -> bool {
    let (Ok(a), Ok(b)) = (a.host(), b.host()) else { return a.overlaps(b) };
    a.as_ptr().addr() < b.as_ptr().addr() + b.len() && b.as_ptr().addr() < a.as_ptr().addr() + a.len()
}
