//! A model's arithmetic, as a list of coarse operations that names no backend.
//!
//! Every value is a matrix of `f32` with one row for each token of a step.

mod builder;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

pub use builder::Builder;

use crate::DType;

/// The result of a node, which is also that node's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(usize);

impl Value {
    /// The node's position in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A constant matrix, stored row by row. A vector has one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Weight {
    /// Its key in [`Bindings::weights`](crate::backend::Bindings::weights).
    pub id: usize,
    /// The number format.
    pub dtype: DType,
    /// Rows: the outputs of a product.
    pub rows: usize,
    /// Weights in a row: the inputs of a product.
    pub columns: usize,
}

impl Weight {
    /// Bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.columns)
    }

    /// Bytes in all rows.
    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }
}

/// Which two of a head's `n` rotated dimensions turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// `2i` with `2i + 1`.
    Adjacent,
    /// `i` with `i + n/2`.
    Halves,
}

/// The shape of an attention layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Heads {
    /// Query heads.
    pub queries: usize,
    /// Key and value heads. Each serves a run of consecutive query heads.
    pub keys: usize,
    /// Dimensions of one head.
    pub size: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

impl Heads {
    /// Heads with the usual scale, one over the root of `size`.
    pub fn new(queries: usize, keys: usize, size: usize) -> Self {
        Self { queries, keys, size, scale: (size as f32).sqrt().recip() }
    }

    /// Numbers in one position's keys, and in its values.
    pub fn cache_width(&self) -> usize {
        self.keys * self.size
    }
}

/// One operation. [`Builder`] has a method of the same name for each.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Op {
    /// The rows in [`Bindings::input`](crate::backend::Bindings::input).
    Input,
    /// For each token, its row of `table`.
    Embed { table: Weight },
    /// `x / sqrt(mean(x²) + epsilon) * gain`, over each run of as many columns as `gain` has.
    RmsNorm { x: Value, gain: Weight, epsilon: f32 },
    /// `x` times the transpose of `weight`.
    MatMul { x: Value, weight: Weight },
    /// The cosine and sine, side by side, of `position * frequencies[i] / divisors[i]`.
    Angles { frequencies: Arc<[f32]>, divisors: Option<Weight> },
    /// Turns the leading dimensions of each head of `x` by `angles`.
    ///
    /// Pair `i` comes out at `2i` and `2i + 1` under either pairing. Attention cannot tell, since
    /// queries and keys are reordered alike.
    Rope { x: Value, angles: Value, head_size: usize, pairing: Pairing },
    /// Appends `k` and `v` to the numbered `cache`, and attends causally over it.
    Attention { q: Value, k: Value, v: Value, heads: Heads, cache: usize },
    /// `silu(gate) * up`.
    Gated { gate: Value, up: Value },
    /// `a + b`.
    Add { a: Value, b: Value },
    /// The `count` largest columns of `x`, largest first, each as its value and then its index.
    ///
    /// Equal values keep their order, and NaN is largest of all.
    TopK { x: Value, count: usize },
}

impl Op {
    /// The values that it reads.
    pub fn inputs(&self) -> Vec<Value> {
        self.clone().inputs_mut().into_iter().map(|value| *value).collect()
    }

    fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Input | Self::Embed { .. } | Self::Angles { .. } => vec![],
            Self::RmsNorm { x, .. } | Self::MatMul { x, .. } | Self::TopK { x, .. } => vec![x],
            Self::Rope { x: a, angles: b, .. } | Self::Gated { gate: a, up: b } | Self::Add { a, b } => vec![a, b],
            Self::Attention { q, k, v, .. } => vec![q, k, v],
        }
    }

    /// The weight that it reads.
    pub fn weight(&self) -> Option<Weight> {
        match *self {
            Self::Embed { table: weight } | Self::RmsNorm { gain: weight, .. } | Self::MatMul { weight, .. } => {
                Some(weight)
            }
            Self::Angles { divisors, .. } => divisors,
            _ => None,
        }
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

/// Nodes with checked shapes, each after its inputs. The last is the output.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
}

impl Graph {
    /// All nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node that computes `value`.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// Every value, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.nodes.len()).map(Value)
    }

    /// The last value.
    pub fn output(&self) -> Value {
        Value(self.nodes.len() - 1)
    }

    /// Columns of the output.
    pub fn output_width(&self) -> usize {
        self.node(self.output()).width
    }

    /// Columns of the input, if there is one.
    pub fn input_width(&self) -> Option<usize> {
        self.nodes.iter().find(|node| node.op == Op::Input).map(|node| node.width)
    }

    /// The weights that it reads, each once.
    pub fn weights(&self) -> BTreeSet<Weight> {
        self.nodes.iter().filter_map(|node| node.op.weight()).collect()
    }

    /// The caches that it uses, by number.
    pub fn caches(&self) -> impl Iterator<Item = (usize, Heads)> {
        self.nodes.iter().filter_map(|node| match node.op {
            Op::Attention { heads, cache, .. } => Some((cache, heads)),
            _ => None,
        })
    }

    /// The weights whose rows form attention heads, with the rows in a head.
    ///
    /// Such a weight is cut into shards only between heads, so that a backend can rotate and cache
    /// a head where it computes it.
    pub(crate) fn weights_in_heads(&self) -> impl Iterator<Item = (Weight, usize)> {
        let uses = self.nodes.iter().flat_map(|node| match node.op {
            Op::Rope { x, head_size, .. } => vec![(x, head_size)],
            Op::Attention { q, k, v, heads, .. } => vec![(q, heads.size), (k, heads.size), (v, heads.size)],
            _ => vec![],
        });
        uses.filter_map(|(value, head_size)| match self.node(value).op {
            Op::MatMul { weight, .. } => Some((weight, head_size)),
            _ => None,
        })
    }

    /// The nodes in `range`, as a graph of their own.
    ///
    /// Of earlier nodes they may read the one just before, which becomes the input, and angles,
    /// which are cheaper to compute again than to pass on.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let inputs = self.nodes[range.clone()].iter().flat_map(|node| node.op.inputs());
        let kept: BTreeSet<usize> = inputs.map(Value::index).chain(range.clone()).collect();
        let kept = Vec::from_iter(kept);
        let nodes = kept.iter().map(|&index| {
            let mut node = self.nodes[index].clone();
            if index < range.start && !matches!(node.op, Op::Angles { .. }) {
                debug_assert_eq!(index + 1, range.start, "only one value may cross a cut");
                node.op = Op::Input;
            }
            for input in node.op.inputs_mut() {
                input.0 = kept.partition_point(|&index| index < input.0);
            }
            node
        });
        Self { nodes: nodes.collect() }
    }

    /// This graph, followed by the choice of the `count` largest outputs.
    pub(crate) fn then_top_k(&self, count: usize) -> Self {
        let last = Node { op: Op::TopK { x: self.output(), count }, width: 2 * count };
        Self { nodes: self.nodes.iter().cloned().chain([last]).collect() }
    }
}

/// The most that [`Op::TopK`] selects.
pub const MAX_TOP_K: usize = 64;
