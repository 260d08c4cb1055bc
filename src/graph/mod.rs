//! A model's arithmetic, as a list of coarse operations that names no backend.
//!
//! Every value is a matrix of `f32` with one row for each token of a step.

mod builder;
mod extract;
mod op;

use std::collections::{BTreeMap, BTreeSet};

pub use builder::Builder;
pub use op::{Activation, Experts, Heads, Norm, Op, Pairing, Weight};
pub(crate) use op::{MAX_EXPERTS, MAX_TOP_K};

/// The result of a node, which is also that node's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The node's position in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// An operation and the width of its result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Columns of the result.
    pub width: usize,
}

/// Nodes with checked shapes, each after its inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    outputs: Vec<Value>,
}

impl Graph {
    /// All nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node that computes `value`, which must be of this graph.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// Every value, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.nodes.len()).map(Value)
    }

    /// The values that go to [`Bindings::outputs`](crate::backend::Bindings::outputs). There is at
    /// least one.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The weights that it reads, each once.
    pub fn weights(&self) -> BTreeSet<Weight> {
        self.nodes.iter().flat_map(|node| node.op.weights()).collect()
    }

    /// The caches that it uses, by number.
    pub fn caches(&self) -> impl Iterator<Item = (usize, Heads)> {
        self.nodes.iter().filter_map(|node| match node.op {
            Op::Attention { heads, cache, .. } => Some((cache, heads)),
            _ => None,
        })
    }

    pub(crate) fn mixtures(&self) -> impl Iterator<Item = Experts> {
        self.nodes.iter().filter_map(|node| match node.op {
            Op::Mixture { experts, .. } => Some(experts),
            _ => None,
        })
    }

    pub(crate) fn width(&self, value: Value) -> usize {
        self.node(value).width
    }

    /// Columns of the first output.
    pub(crate) fn output_width(&self) -> usize {
        self.width(self.outputs[0])
    }

    /// Columns of each input, by slot.
    pub(crate) fn input_widths(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter(|node| matches!(node.op, Op::Input { .. })).map(|node| node.width)
    }

    /// The most numbers that one token takes in a value, or inside a mixture.
    pub(crate) fn widest(&self) -> usize {
        let widths = self.nodes.iter().map(|node| match node.op {
            Op::Mixture { x, routes, experts } => {
                self.width(routes) / 2 * node.width.max(experts.down.columns).max(self.width(x))
            }
            _ => node.width,
        });
        widths.max().unwrap_or(1)
    }

    pub(crate) fn grains(&self) -> Grains {
        let in_heads = |mut value: Value, head_size: usize| loop {
            match self.node(value).op {
                Op::MatMul { weight, .. } => return Some((weight.id, head_size)),
                Op::Bias { x, .. } | Op::RmsNorm { x, .. } => value = x,
                _ => return None,
            }
        };
        let grains = self.nodes.iter().flat_map(|node| match node.op {
            Op::Rope { x, head_size, .. } => vec![in_heads(x, head_size)],
            Op::Attention { q, k, v, heads, .. } => [q, k, v].map(|value| in_heads(value, heads.size)).into(),
            Op::Mixture { experts, .. } => experts.stacks().map(|it| Some((it.id, it.rows / experts.count))).into(),
            _ => vec![],
        });
        Grains(grains.flatten().collect())
    }

    /// For rewriting a graph in place. The caller keeps the shapes right.
    pub(crate) fn node_mut(&mut self, value: Value) -> &mut Node {
        &mut self.nodes[value.0]
    }

    /// This graph, followed by the choice of the `count` largest columns of its output.
    pub(crate) fn then_top_k(&self, count: usize) -> Self {
        let last = Node { op: Op::TopK { x: self.outputs[0], count }, width: 2 * count };
        Self { nodes: self.nodes.iter().cloned().chain([last]).collect(), outputs: vec![Value(self.nodes.len())] }
    }
}

/// Some weights may be cut only between heads or experts. That lets a backend rotate and cache a head
/// where it computes it, and find an expert in one shard.
#[derive(Clone, Debug)]
pub(crate) struct Grains(BTreeMap<usize, usize>);

impl Grains {
    /// The rows of `weight` that must stay together.
    pub fn of(&self, weight: Weight) -> usize {
        self.0.get(&weight.id).copied().unwrap_or(1)
    }
}
