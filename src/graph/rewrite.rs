//! Makes graphs that compute the same in another way, for experts that are partly in a cache.

use std::{collections::BTreeSet, ops::Range};

use super::{Builder, Experts, Graph, Node, Op, RowSource, Value, Weight, WeightUse};

/// Copies of some experts of a mixture, which are numbered apart from it.
#[derive(Clone, Copy)]
pub(crate) struct CachedExperts {
    pub experts: Experts,
    /// For each of the mixture's experts, the number of its copy, or else its own.
    pub table: Weight,
}

impl CachedExperts {
    /// What a backend must support to read them without the host's help.
    pub fn operation(&self) -> Op {
        Op::Reroute { routes: Value(0), table: self.table }
    }
}

impl Graph {
    /// Makes each mixture for which `cached` has copies a sum of two: one over the copies, and one over the rest.
    pub(crate) fn reading_caches(&self, cached: impl Fn(Value) -> Option<CachedExperts>) -> Self {
        let mut nodes: Vec<Node> = Vec::new();
        let mut renamed: Vec<Value> = Vec::new();
        for (value, node) in self.values().zip(&self.nodes) {
            let mut push = |op: Op, width: usize| {
                nodes.push(Node { op, width, block: node.block });
                Value(nodes.len() - 1)
            };
            let result = match (self.describe(value).weights, cached(value)) {
                (WeightUse::Experts { x, routes, experts }, Some(copies)) => {
                    let x = renamed[x.0];
                    let routes =
                        push(Op::Reroute { routes: renamed[routes.0], table: copies.table }, self.width(routes));
                    let misses = push(Builder::mixture_of(x, routes, experts), node.width);
                    let hits = push(Builder::mixture_of(x, routes, copies.experts), node.width);
                    push(Op::Add { a: hits, b: misses }, node.width)
                }
                _ => {
                    let mut op = node.op.clone();
                    op.inputs_mut().into_iter().for_each(|input| *input = renamed[input.0]);
                    push(op, node.width)
                }
            };
            renamed.push(result);
        }
        Self { nodes, outputs: self.outputs.iter().map(|value| renamed[value.0]).collect() }
    }

    /// In each block, moves the first node that `is_slow` as far forward as it can go, and what depends on it as
    /// far back. What then lies between can be computed meanwhile.
    pub(crate) fn starting_early(&self, is_slow: impl Fn(Value) -> bool) -> Self {
        let mut order = Vec::new();
        for block in self.blocks() {
            let mut values = Vec::from_iter(block.clone().map(Value));
            if let Some(slow) = values.iter().copied().find(|&value| is_slow(value)) {
                let before = self.needed_before(slow, block.start);
                let after = self.waiting_for(slow..Value(slow.0 + 1), block.end);
                values.sort_by_key(|value| (!before.contains(value), after.contains(value)));
            }
            order.append(&mut values);
        }
        let mut renamed = vec![Value(0); order.len()];
        order.iter().enumerate().for_each(|(place, value)| renamed[value.0] = Value(place));
        let nodes = order.into_iter().map(|value| {
            let mut node = self.node(value).clone();
            node.op.inputs_mut().into_iter().for_each(|input| *input = renamed[input.0]);
            node
        });
        Self { nodes: nodes.collect(), outputs: self.outputs.iter().map(|value| renamed[value.0]).collect() }
    }

    /// With these as outputs too, after its own.
    pub(crate) fn with_outputs(mut self, more: impl IntoIterator<Item = Value>) -> Self {
        self.outputs.extend(more);
        self
    }

    /// The nodes of each block that it has some of.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let mut start = 0;
        self.nodes.chunk_by(|a, b| a.block == b.block).map(move |block| {
            start += block.len();
            start - block.len()..start
        })
    }

    /// The nodes between the `slow` ones and `end` that must stay behind them.
    pub(crate) fn waiting_for(&self, slow: Range<Value>, end: usize) -> BTreeSet<Value> {
        let mut waiting = BTreeSet::new();
        for value in (slow.end.0..end).map(Value) {
            let waits = |input: &Value| slow.contains(input) || waiting.contains(input);
            if self.keeps_its_place(value) || self.node(value).op.inputs().iter().any(waits) {
                waiting.insert(value);
            }
        }
        waiting
    }

    /// `last`, and the nodes from `start` on that must stay before it.
    fn needed_before(&self, last: Value, start: usize) -> BTreeSet<Value> {
        let mut needed = BTreeSet::from([last]);
        for value in (start..=last.0).rev().map(Value) {
            if self.keeps_its_place(value) || needed.contains(&value) {
                needed.insert(value);
                needed.extend(self.node(value).op.inputs());
            }
        }
        needed
    }

    /// Inputs are numbered in order, and nodes that share a state depend on each other through it.
    fn keeps_its_place(&self, value: Value) -> bool {
        matches!(self.describe(value).rows, RowSource::Input(_) | RowSource::State(..))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn what_does_not_depend_on_a_slow_node_comes_between_it_and_what_does() {
        let mut graph = Builder::new();
        let x = graph.input(8);
        let shared = graph.scale(x, 2.0);
        let table = graph.weight(DType::F32, 1, 8);
        let slow = graph.gain(x, table);
        let scaled = graph.scale(slow, 3.0);
        let more = graph.multiply(shared, x);
        graph.add(scaled, more);
        let moved = graph.finish().unwrap().starting_early(|value| value == slow);
        let names = Vec::from_iter(moved.descriptions().map(|it| it.name));
        assert_eq!(names, ["Input", "Gain", "Scale", "Multiply", "Scale", "Add"]);
        assert_eq!(moved.node(moved.outputs()[0]).op.inputs(), [Value(4), Value(3)]);
    }
}
