//! A model's arithmetic, as a list of coarse operations that names no backend.
//!
//! Every value is a matrix of `f32` with one row for each token of a step.

mod attention;
mod builder;
mod check;
mod describe;
mod experts;
mod extract;
mod op;
mod recurrence;
mod rewrite;
mod slice;

use std::collections::{BTreeMap, BTreeSet};

pub use attention::{Attend, AttentionForm, SelectBlocks};
pub use builder::Builder;
pub(crate) use describe::{RowSource, State, WeightUse};
pub use experts::{Adjustment, Experts};
pub use op::{Activation, Function, Heads, NgramHash, Norm, Op, Pairing, Weight};
pub(crate) use op::{MAX_EXPERTS, MAX_TAPS, MAX_TOP_K};
pub use recurrence::{Recurrence, RecurrentHeads, Rule};
pub(crate) use rewrite::CachedExperts;
pub(crate) use slice::{Terms, lcm};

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
    /// The block of its network that it belongs to. It keeps the number when a graph is cut.
    pub(crate) block: usize,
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

    /// The caches that it uses, by number, each once.
    pub fn caches(&self) -> impl Iterator<Item = (usize, Heads)> {
        BTreeMap::from_iter(self.nodes.iter().filter_map(|node| node.op.cache())).into_iter()
    }

    /// How often each value is read, by a node or as an output.
    pub(crate) fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        for value in self.nodes.iter().flat_map(|node| node.op.inputs()).chain(self.outputs.iter().copied()) {
            readers[value.0] += 1;
        }
        readers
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
        let widths = self.values().map(|value| match self.describe(value).weights {
            WeightUse::Experts { x, routes, experts } => {
                self.picks(routes) * self.width(value).max(experts.down.columns).max(self.width(x))
            }
            WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable | WeightUse::Matrix(_) => self.width(value),
        });
        widths.max().unwrap_or(1)
    }

    pub(crate) fn grains(&self) -> Grains {
        let mut grains = BTreeMap::new();
        for node in &self.nodes {
            if let Op::Rope { x, head_size, .. } = node.op {
                grains.extend(self.product_behind(x).map(|weight| (weight.id, head_size)));
            }
            if let Some(Attend { q, k, v, heads, .. }) = node.op.as_attention() {
                let products = [q].into_iter().chain(k).chain(v).filter_map(|value| self.product_behind(value));
                grains.extend(products.map(|weight| (weight.id, heads.size)));
            }
            if let Op::MatMulHeads { weight, heads, .. } = node.op {
                grains.insert(weight.id, weight.rows / heads);
            }
        }
        for experts in self.mixtures() {
            grains.extend(experts.stacks().iter().map(|stack| (stack.id, stack.rows / experts.count)));
            // A product has one binding left for its table.
            grains.extend(experts.tables().map(|table| (table.id, table.rows)));
        }
        Grains(grains)
    }

    /// The matrix that `value` comes from, through nothing but biases and norms.
    fn product_behind(&self, mut value: Value) -> Option<Weight> {
        while let Op::Bias { x, .. } | Op::RmsNorm { x, .. } = self.node(value).op {
            value = x;
        }
        let Op::MatMul { weight, .. } = self.node(value).op else { return None };
        Some(weight)
    }

    /// This graph, followed by the choice of the `count` largest columns of its output.
    pub(crate) fn then_top_k(&self, count: usize) -> Self {
        let x = self.outputs[0];
        let last = Node { op: Op::TopK { x, count }, width: 2 * count, block: self.node(x).block };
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
