//! Joins the nodes of a graph into the larger steps that kernels carry out.

use super::variants::MAX_VECTOR_TOKENS;
use crate::{
    backend::CacheType,
    graph::{Graph, Heads, Op, Pairing, Value, Weight},
};

pub(super) enum Fused {
    /// A node on its own.
    Node(Value),
    Product(Product),
    /// Appends keys and values to a cache.
    Store {
        k: Value,
        v: Value,
        heads: Heads,
        cache: usize,
    },
    /// Attends over a cache that already holds the step's keys and values.
    Attend {
        q: Value,
        heads: Heads,
        cache: usize,
        out: Value,
    },
}

/// Matrix products of one input.
pub(super) struct Product {
    pub x: Value,
    /// The gain and epsilon of an RMS norm that `x` goes through first.
    pub norm: Option<(Weight, f32)>,
    pub finish: Finish,
}

/// What becomes of the sums.
pub(super) enum Finish {
    Store {
        weight: Weight,
        residual: Option<Value>,
        out: Value,
    },
    Gate {
        gate: Weight,
        up: Weight,
        out: Value,
    },
    /// Queries, keys and values. The first two are rotated.
    Heads {
        parts: [(Weight, Target); 3],
        rotation: Rotation,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    Value(Value),
    Keys(usize),
    Values(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Rotation {
    pub angles: Value,
    pub head_size: usize,
    pub pairing: Pairing,
}

impl Fused {
    /// The values that it reads, and those that it writes.
    pub fn values(&self, graph: &Graph) -> (Vec<Value>, Vec<Value>) {
        match *self {
            Self::Node(value) => (graph.node(value).op.inputs(), vec![value]),
            Self::Store { k, v, .. } => (vec![k, v], vec![]),
            Self::Attend { q, out, .. } => (vec![q], vec![out]),
            Self::Product(Product { x, ref finish, .. }) => match *finish {
                Finish::Store { residual, out, .. } => ([x].into_iter().chain(residual).collect(), vec![out]),
                Finish::Gate { out, .. } => (vec![x], vec![out]),
                Finish::Heads { parts, rotation } => {
                    let written = parts.into_iter().filter_map(|(_, target)| match target {
                        Target::Value(value) => Some(value),
                        Target::Keys(_) | Target::Values(_) => None,
                    });
                    (vec![x, rotation.angles], written.collect())
                }
            },
        }
    }
}

/// Works back from the output, so that each node absorbs the inputs that only it reads.
pub(super) fn fuse(graph: &Graph, tokens: usize, cache_type: CacheType) -> Vec<Fused> {
    let mut readers = vec![0; graph.nodes().len()];
    for input in graph.nodes().iter().flat_map(|node| node.op.inputs()) {
        readers[input.index()] += 1;
    }
    let fuser = Fuser { graph, readers, tokens, cache_type };
    let mut needed = vec![false; graph.nodes().len()];
    needed[graph.output().index()] = true;
    let mut reversed = Vec::new();
    for value in graph.values().rev() {
        // Attention always runs, for the sake of its cache.
        if needed[value.index()] || matches!(graph.node(value).op, Op::Attention { .. }) {
            for step in fuser.steps_ending_in(value).into_iter().rev() {
                let (reads, writes) = step.values(graph);
                writes.into_iter().for_each(|value| needed[value.index()] = false);
                reads.into_iter().for_each(|value| needed[value.index()] = true);
                reversed.push(step);
            }
        }
    }
    reversed.into_iter().rev().collect()
}

struct Fuser<'a> {
    graph: &'a Graph,
    readers: Vec<usize>,
    tokens: usize,
    cache_type: CacheType,
}

impl Fuser<'_> {
    fn steps_ending_in(&self, out: Value) -> Vec<Fused> {
        let fused = match self.graph.node(out).op {
            Op::MatMul { x, weight } => Some(self.product(x, Finish::Store { weight, residual: None, out })),
            Op::Add { a, b } => self.residual(b, a, out).or_else(|| self.residual(a, b, out)),
            Op::Gated { gate, up } => self.gate(gate, up, out),
            Op::Attention { q, k, v, heads, cache } => {
                let product = self.heads([q, k, v], heads, cache);
                let cached = product.is_some() && self.cache_type == CacheType::F16;
                let store = (!cached).then_some(Fused::Store { k, v, heads, cache });
                return [product, store, Some(Fused::Attend { q, heads, cache, out })].into_iter().flatten().collect();
            }
            _ => None,
        };
        vec![fused.unwrap_or(Fused::Node(out))]
    }

    fn residual(&self, product: Value, residual: Value, out: Value) -> Option<Fused> {
        let (x, weight) = self.private_product(product)?;
        Some(self.product(x, Finish::Store { weight, residual: Some(residual), out }))
    }

    fn gate(&self, gate: Value, up: Value, out: Value) -> Option<Fused> {
        let ((x, gate), (other_x, up)) = (self.private_product(gate)?, self.private_product(up)?);
        (x == other_x && gate.dtype == up.dtype).then(|| self.product(x, Finish::Gate { gate, up, out }))
    }

    fn heads(&self, [q, k, v]: [Value; 3], heads: Heads, cache: usize) -> Option<Fused> {
        let ((raw_q, rotation), (raw_k, k_rotation)) = (self.private_rope(q)?, self.private_rope(k)?);
        let [(x, to_q), (k_x, to_k), (v_x, to_v)] =
            [self.private_product(raw_q)?, self.private_product(raw_k)?, self.private_product(v)?];
        // A byte cache needs the largest of 32 results, which no one invocation has.
        let (keys, values) = match self.cache_type {
            CacheType::F16 => (Target::Keys(cache), Target::Values(cache)),
            CacheType::Q8_0 => (Target::Value(k), Target::Value(v)),
        };
        let parts = [(to_q, Target::Value(q)), (to_k, keys), (to_v, values)];
        let alike = [k_x, v_x] == [x, x] && rotation == k_rotation && rotation.head_size == heads.size;
        alike.then(|| self.product(x, Finish::Heads { parts, rotation }))
    }

    /// Only the mat-vec kernel applies a norm. For a prompt, norming once is cheaper.
    fn product(&self, x: Value, finish: Finish) -> Fused {
        let node = self.graph.node(x);
        Fused::Product(match node.op {
            Op::RmsNorm { x, gain, epsilon } if self.tokens <= MAX_VECTOR_TOKENS && gain.columns == node.width => {
                Product { x, norm: Some((gain, epsilon)), finish }
            }
            _ => Product { x, norm: None, finish },
        })
    }

    /// The operation behind a value that only one node reads, once.
    fn private(&self, value: Value) -> Option<&Op> {
        (self.readers[value.index()] == 1).then(|| &self.graph.node(value).op)
    }

    fn private_product(&self, value: Value) -> Option<(Value, Weight)> {
        match *self.private(value)? {
            Op::MatMul { x, weight } => Some((x, weight)),
            _ => None,
        }
    }

    fn private_rope(&self, value: Value) -> Option<(Value, Rotation)> {
        match *self.private(value)? {
            Op::Rope { x, angles, head_size, pairing } => Some((x, Rotation { angles, head_size, pairing })),
            _ => None,
        }
    }
}
