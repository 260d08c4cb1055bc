//! The steps that kernels carry out, as plain data. Most stand for several nodes of a graph.

use crate::graph::{Activation, Experts, Graph, Heads, Norm, Pairing, Value, Weight};

pub(super) enum Fused {
    /// A node on its own.
    Node(Value),
    Product(Product),
    Norm {
        x: Value,
        norm: Norm,
        outlet: Outlet,
    },
    Mixture(Mixture),
    Convolution(Convolution),
    /// Adjusts queries, keys and perhaps values, and rotates the first two.
    FinishHeads {
        parts: Vec<(Value, Target)>,
        adjustment: Adjustment,
        rotation: Rotation,
        heads: Heads,
        cache: usize,
    },
    /// Appends keys and values to a cache.
    Store {
        k: Value,
        v: Value,
        heads: Heads,
        cache: usize,
    },
    Attend(Attention),
}

/// Attends over a cache that already holds the step's values and, but for `new_heads`, its keys.
pub(super) struct Attention {
    pub q: Value,
    pub new_heads: Option<NewHeads>,
    pub heads: Heads,
    pub cache: usize,
    pub out: Value,
}

/// `out = residual + scale * result`.
#[derive(Clone, Copy)]
pub(super) struct Outlet {
    pub scale: f32,
    pub residual: Option<Value>,
    pub out: Value,
}

/// Matrix products of one input.
pub(super) struct Product {
    pub x: Value,
    /// What `x` goes through first.
    pub norm: Option<Norm>,
    pub finish: Finish,
}

pub(super) struct Mixture {
    pub x: Value,
    /// What `x` goes through first.
    pub norm: Option<Norm>,
    pub routes: Value,
    /// What the routes are computed from, if this step is to do that.
    pub router: Option<Router>,
    pub experts: Experts,
    pub outlet: Outlet,
}

/// `out = gate_after * convolution(gate_before * x)`.
pub(super) struct Convolution {
    pub x: Value,
    pub gate_before: Option<Value>,
    pub gate_after: Option<Value>,
    pub taps: Weight,
    pub state: usize,
    pub out: Value,
}

#[derive(Clone, Copy)]
pub(super) struct Router {
    pub logits: Value,
    pub normalise: bool,
}

/// One token's keys which, like its queries, are still to be normed by head and rotated.
#[derive(Clone, Copy)]
pub(super) struct NewHeads {
    pub k: Value,
    /// Of the queries, and of the keys.
    pub norms: [Norm; 2],
    pub rotation: Rotation,
}

/// What becomes of the sums.
pub(super) enum Finish {
    Store {
        weight: Weight,
        outlet: Outlet,
    },
    Gate {
        gate: Weight,
        up: Weight,
        activation: Activation,
        out: Value,
    },
    /// Queries, keys and values. The rotation is for the first two.
    Heads {
        parts: [(Weight, Target); 3],
        rotation: Option<Rotation>,
        heads: Heads,
        cache: usize,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    Value(Value),
    Keys,
    Values,
}

#[derive(Clone, Copy)]
pub(super) enum Adjustment {
    None,
    Biases([Weight; 3]),
    /// Of queries and keys: both over heads, or both over whole rows.
    Norms([Norm; 2]),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Rotation {
    pub angles: Value,
    pub head_size: usize,
    pub pairing: Pairing,
}

impl Target {
    fn value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            Self::Keys | Self::Values => None,
        }
    }
}

impl Fused {
    /// The values that it reads, and those that it writes.
    pub fn values(&self, graph: &Graph) -> (Vec<Value>, Vec<Value>) {
        let draining = |reads: &[Value], it: Outlet| (reads.iter().copied().chain(it.residual).collect(), vec![it.out]);
        match *self {
            Self::Node(value) => (graph.node(value).op.inputs(), vec![value]),
            Self::Norm { x, outlet, .. } => draining(&[x], outlet),
            Self::Mixture(Mixture { x, routes, router: None, outlet, .. }) => draining(&[x, routes], outlet),
            Self::Mixture(Mixture { x, routes, router: Some(router), outlet, .. }) => {
                (draining(&[x, router.logits], outlet).0, vec![routes, outlet.out])
            }
            Self::Convolution(Convolution { x, gate_before, gate_after, out, .. }) => {
                ([x].into_iter().chain(gate_before).chain(gate_after).collect(), vec![out])
            }
            Self::FinishHeads { ref parts, rotation, .. } => (
                parts.iter().map(|part| part.0).chain([rotation.angles]).collect(),
                parts.iter().filter_map(|part| part.1.value()).collect(),
            ),
            Self::Store { k, v, .. } => (vec![k, v], vec![]),
            Self::Attend(Attention { q, new_heads: None, out, .. }) => (vec![q], vec![out]),
            Self::Attend(Attention { q, new_heads: Some(new), out, .. }) => {
                (vec![q, new.k, new.rotation.angles], vec![out])
            }
            Self::Product(Product { x, ref finish, .. }) => match *finish {
                Finish::Store { outlet, .. } => draining(&[x], outlet),
                Finish::Gate { out, .. } => (vec![x], vec![out]),
                Finish::Heads { parts, rotation, .. } => (
                    [x].into_iter().chain(rotation.map(|it| it.angles)).collect(),
                    parts.iter().filter_map(|part| part.1.value()).collect(),
                ),
            },
        }
    }
}
