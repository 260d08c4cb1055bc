//! The steps that kernels carry out, as plain data. Most stand for several nodes of a graph.

use crate::graph::{Activation, Adjustment, Attend, Experts, Function, Graph, Heads, Norm, Pairing, Value, Weight};

pub(super) enum Fused {
    /// A node on its own.
    Node(Value),
    Product(Product),
    Norm {
        x: Value,
        norm: Norm,
        outlet: Outlet,
        /// An `F32` vector, as wide as a row, that multiplies what comes out of the outlet.
        last_gain: Option<Weight>,
    },
    Pointwise(Pointwise),
    Join(Join),
    Mixture(Mixture),
    Convolution(Convolution),
    /// Prepares queries, keys and perhaps values, and rotates the first two.
    FinishHeads {
        parts: Vec<(Value, Target)>,
        preparation: Preparation,
        rotation: Rotation,
        heads: Heads,
        cache: usize,
    },
    /// Appends keys and values to a cache.
    Store {
        k: Value,
        v: Option<Value>,
        heads: Heads,
        cache: usize,
    },
    Attend(Attention),
}

/// Attends over a cache that already holds the step's values and, but for `new_heads`, its keys.
pub(super) struct Attention {
    /// Its keys and values are not read. With `new_heads`, its queries are the raw ones.
    pub attend: Attend,
    pub new_heads: Option<NewHeads>,
    pub out: Value,
}

pub(super) struct Pointwise {
    pub arithmetic: Arithmetic,
    pub operands: Vec<Operand>,
    pub outlet: Outlet,
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Copy,
    Add,
    Multiply,
    Gate(Activation),
    Map(Function),
    Bias(Weight),
    Gain(Weight),
}

/// `value * factor`, with `each` column repeated so often, and then the row until it is wide enough.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub value: Value,
    pub factor: f32,
    pub each: usize,
}

/// Heads of `norm(a)` and `rotation(b)`.
pub(super) struct Join {
    pub a: Value,
    pub norm: Option<Norm>,
    pub b: Value,
    pub rotation: Option<Rotation>,
    pub heads: usize,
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
    /// The values, if they are still to be normed too. Their gains are in `F32`.
    pub v: Option<(Value, Norm)>,
    pub rotation: Rotation,
}

/// What becomes of the sums.
pub(super) enum Finish {
    Store {
        weight: Weight,
        /// A table of one row. A gain rules out a residual.
        adjustment: Option<Adjustment>,
        outlet: Outlet,
    },
    /// Each is stored as it is.
    Several(Vec<(Weight, Value)>),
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
pub(super) enum Preparation {
    None,
    Biases([Weight; 3]),
    /// Of queries and keys: both over heads, or both over whole rows.
    Norms([Norm; 2]),
    /// Of the heads of all three.
    AllNorms([Norm; 3]),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Rotation {
    pub angles: Value,
    pub head_size: usize,
    pub pairing: Pairing,
}

impl Outlet {
    pub fn is_plain(&self) -> bool {
        self.scale == 1.0 && self.residual.is_none()
    }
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
            Self::Pointwise(Pointwise { ref operands, outlet, .. }) => {
                draining(&Vec::from_iter(operands.iter().map(|operand| operand.value)), outlet)
            }
            Self::Join(Join { a, b, rotation, out, .. }) => {
                ([a, b].into_iter().chain(rotation.map(|it| it.angles)).collect(), vec![out])
            }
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
            Self::Store { k, v, .. } => ([k].into_iter().chain(v).collect(), vec![]),
            Self::Attend(Attention { attend, new_heads, out }) => {
                let new = new_heads
                    .into_iter()
                    .flat_map(|new| [new.k, new.rotation.angles].into_iter().chain(new.v.map(|it| it.0)));
                ([attend.q].into_iter().chain(attend.blocks).chain(new).collect(), vec![out])
            }
            Self::Product(Product { x, ref finish, .. }) => match *finish {
                Finish::Store { outlet, .. } => draining(&[x], outlet),
                Finish::Gate { out, .. } => (vec![x], vec![out]),
                Finish::Several(ref parts) => (vec![x], parts.iter().map(|part| part.1).collect()),
                Finish::Heads { parts, rotation, .. } => (
                    [x].into_iter().chain(rotation.map(|it| it.angles)).collect(),
                    parts.iter().filter_map(|part| part.1.value()).collect(),
                ),
            },
        }
    }
}
