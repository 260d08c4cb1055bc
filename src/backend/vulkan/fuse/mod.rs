//! Joins the nodes of a graph into the larger steps that kernels carry out.

mod attention;

use super::steps::{
    Arithmetic, Convolution, Finish, Fused, Join, Mixture, Operand, Outlet, Pointwise, Product, Rotation, Router,
};
use crate::{
    DType,
    graph::{Adjustment, Graph, Norm, Op, RowSource, SelectBlocks, Value, Weight},
};

/// Which kernel writes keys and values to the cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CacheWrites {
    /// The one that computes them.
    Fused,
    /// One of its own. A quantised cache needs the largest of 32 results, which no one invocation has, and
    /// a cache in shards needs more bindings than a product has.
    Separate,
}

/// Works back from the outputs, so that each node absorbs the inputs that only it reads.
pub(super) fn fuse(graph: &Graph, tokens: usize, cache_writes: CacheWrites) -> Vec<Fused> {
    let fuser = Fuser { graph, readers: graph.readers(), tokens, cache_writes };
    let mut needed = vec![false; graph.nodes().len()];
    graph.outputs().iter().for_each(|output| needed[output.index()] = true);
    let mut reversed = Vec::new();
    // The states of nodes that a later one has absorbed.
    let mut served = Vec::new();
    for value in graph.values().rev() {
        // What has a state always runs, for the sake of later steps.
        let has_state = matches!(graph.describe(value).rows, RowSource::State(number, _) if !served.contains(&number));
        if needed[value.index()] || has_state {
            for step in fuser.steps_ending_in(value).into_iter().rev() {
                if let Fused::Convolution(convolution) = &step {
                    served.push(convolution.state);
                }
                let (reads, writes) = step.values(graph);
                writes.into_iter().for_each(|value| needed[value.index()] = false);
                reads.into_iter().for_each(|value| needed[value.index()] = true);
                reversed.push(step);
            }
        }
    }
    gather_products(reversed.into_iter().rev())
}

/// Makes one step of neighbouring products of one input whose sums are only stored.
fn gather_products(steps: impl Iterator<Item = Fused>) -> Vec<Fused> {
    let stored = |product: &Product| match product.finish {
        Finish::Store { weight, adjustment: None, outlet } if outlet.is_plain() => Some(vec![(weight, outlet.out)]),
        Finish::Several(ref parts) => Some(parts.clone()),
        _ => None,
    };
    let mut gathered = Vec::new();
    for step in steps {
        if let (Some(Fused::Product(last)), Fused::Product(next)) = (gathered.last_mut(), &step)
            && (last.x, last.norm) == (next.x, next.norm)
            && let Some((earlier, later)) = stored(last).zip(stored(next))
        {
            last.finish = Finish::Several([earlier, later].concat());
        } else {
            gathered.push(step);
        }
    }
    gathered
}

struct Fuser<'a> {
    graph: &'a Graph,
    readers: Vec<usize>,
    tokens: usize,
    cache_writes: CacheWrites,
}

impl Fuser<'_> {
    fn steps_ending_in(&self, out: Value) -> Vec<Fused> {
        let op = &self.graph.node(out).op;
        if let Some(attend) = op.as_attention() {
            return self.attention(attend, out);
        }
        let outlet = Outlet { scale: 1.0, residual: None, out };
        let fused = match *op {
            Op::Add { a, b } => return self.sum(a, b, outlet),
            Op::SelectBlocks(SelectBlocks { k, heads, cache, .. }) => {
                return vec![Fused::Store { k, v: None, heads, cache }, Fused::Node(out)];
            }
            Op::Gain { x, gain } => self.gained_norm(x, gain, out),
            Op::Join { a, b, heads } => Some(self.join(a, b, heads, out)),
            // The rest is for `draining` to fuse, or runs on its own.
            _ => None,
        };
        let fused = fused.or_else(|| self.gate_or_convolution(op, out)).or_else(|| self.draining(op, outlet));
        vec![fused.unwrap_or(Fused::Node(out))]
    }

    /// The step that computes one term adds the other.
    fn sum(&self, a: Value, b: Value, outlet: Outlet) -> Vec<Fused> {
        let onto = |term: Value, residual: Value, out: Value| {
            self.draining(self.private(term)?, Outlet { residual: Some(residual), out, ..outlet })
        };
        let fused = [(b, a), (a, b)].into_iter().find_map(|(term, residual)| match *self.private(term)? {
            // As with a shared expert beside the routed ones. The first sum takes the place of its term.
            Op::Add { a: first, b: second } => {
                Some(vec![onto(first, residual, first)?, onto(second, first, outlet.out)?])
            }
            _ => Some(vec![onto(term, residual, outlet.out)?]),
        });
        fused.unwrap_or_else(|| vec![self.plain_sum(a, b, outlet)])
    }

    /// One step also adds up two parts that come from other devices, and adds that to the residual stream.
    fn plain_sum(&self, a: Value, b: Value, outlet: Outlet) -> Fused {
        let is_input = |value: Value| matches!(self.graph.node(value).op, Op::Input { .. });
        match self.private(b) {
            Some(&Op::Add { a: first, b: second }) if is_input(second) => {
                self.pointwise(Arithmetic::Add, &[first, second], Outlet { residual: Some(a), ..outlet })
            }
            _ => self.pointwise(Arithmetic::Add, &[a, b], outlet),
        }
    }

    /// The steps that have no outlet.
    fn gate_or_convolution(&self, op: &Op, out: Value) -> Option<Fused> {
        match *op {
            Op::Gated { gate, up, activation } => {
                let products = self.private_product(gate).zip(self.private_product(up));
                let alike = products.filter(|((x, gate), (other_x, up))| x == other_x && gate.dtype == up.dtype);
                alike.map(|((x, gate), (_, up))| self.product(x, Finish::Gate { gate, up, activation, out }))
            }
            Op::Multiply { a, b } => {
                [(b, a), (a, b)].into_iter().find_map(|(x, gate)| self.convolution(self.private(x)?, Some(gate), out))
            }
            _ => self.convolution(op, None, out),
        }
    }

    /// The step that computes `op`, if that is a convolution, with any gate before it.
    fn convolution(&self, op: &Op, gate_after: Option<Value>, out: Value) -> Option<Fused> {
        let &Op::Convolve { x, taps, state } = op else { return None };
        let (x, gate_before) = match self.private(x) {
            Some(&Op::Multiply { a, b }) => (b, Some(a)),
            _ => (x, None),
        };
        Some(Fused::Convolution(Convolution { x, gate_before, gate_after, taps, state, out }))
    }

    /// The step that computes `op` into `outlet`, if there is a kernel for that.
    fn draining(&self, op: &Op, outlet: Outlet) -> Option<Fused> {
        // Such a step saves more than an outlet would.
        if self.gate_or_convolution(op, outlet.out).is_some() {
            return None;
        }
        let pointwise = |arithmetic, operands: &[Value]| self.pointwise(arithmetic, operands, outlet);
        Some(match *op {
            Op::Scale { x, factor } if outlet.scale == 1.0 => {
                let outlet = Outlet { scale: factor, ..outlet };
                let fused = self.private(x).and_then(|op| self.draining(op, outlet));
                fused.unwrap_or_else(|| self.pointwise(Arithmetic::Copy, &[x], outlet))
            }
            Op::MatMul { x, weight } => self.product(x, Finish::Store { weight, adjustment: None, outlet }),
            Op::RmsNorm { x, norm } => Fused::Norm { x, norm, outlet, last_gain: None },
            Op::Mixture { x, routes, experts } | Op::AdjustedMixture { x, routes, experts } => {
                let (x, norm) = self.through_norm(x);
                let router = match self.private(routes) {
                    Some(&Op::Route { x: logits, normalise, .. }) => Some(Router { logits, normalise }),
                    _ => None,
                };
                Fused::Mixture(Mixture { x, norm, routes, router, experts, outlet })
            }
            Op::Bias { x, bias } => self
                .adjusted_product(x, Adjustment::Bias(bias), outlet)
                .unwrap_or_else(|| pointwise(Arithmetic::Bias(bias), &[x])),
            Op::Gain { x, gain } => self
                .adjusted_product(x, Adjustment::Gain(gain), outlet)
                .filter(|_| outlet.residual.is_none())
                .unwrap_or_else(|| pointwise(Arithmetic::Gain(gain), &[x])),
            Op::Gated { gate, up, activation } => pointwise(Arithmetic::Gate(activation), &[gate, up]),
            Op::Multiply { a, b } => pointwise(Arithmetic::Multiply, &[a, b]),
            Op::Map { x, function } => pointwise(Arithmetic::Map(function), &[x]),
            Op::Broadcast { x, each, .. } => {
                let operands = vec![Operand { value: x, factor: 1.0, each }];
                Fused::Pointwise(Pointwise { arithmetic: Arithmetic::Copy, operands, outlet })
            }
            _ => return None,
        })
    }

    fn adjusted_product(&self, value: Value, adjustment: Adjustment, outlet: Outlet) -> Option<Fused> {
        let (x, weight) = self.private_product(value).filter(|_| adjustment.table().dtype == DType::F32)?;
        Some(self.product(x, Finish::Store { weight, adjustment: Some(adjustment), outlet }))
    }

    /// The step for `value * gain`, if a norm's kernel computes `value`.
    fn gained_norm(&self, value: Value, gain: Weight, out: Value) -> Option<Fused> {
        self.private(value).filter(|_| gain.dtype == DType::F32)?;
        let [Fused::Norm { x, norm, outlet, last_gain: None }] = self.steps_ending_in(value)[..] else { return None };
        Some(Fused::Norm { x, norm, outlet: Outlet { out, ..outlet }, last_gain: Some(gain) })
    }

    fn pointwise(&self, arithmetic: Arithmetic, operands: &[Value], outlet: Outlet) -> Fused {
        let operand = |&value: &Value| {
            let (value, each) = match self.graph.node(value).op {
                Op::Broadcast { x, each, .. } => (x, each),
                _ => (value, 1),
            };
            match self.private(value) {
                Some(&Op::Scale { x, factor }) => Operand { value: x, factor, each },
                _ => Operand { value, factor: 1.0, each },
            }
        };
        Fused::Pointwise(Pointwise { arithmetic, operands: operands.iter().map(operand).collect(), outlet })
    }

    fn join(&self, a: Value, b: Value, heads: usize, out: Value) -> Fused {
        let (a, norm) = match self.private(a) {
            Some(&Op::RmsNorm { x, norm }) if norm.gain.columns * heads == self.graph.width(a) => (x, Some(norm)),
            _ => (a, None),
        };
        let rope = self.private_rope(b).filter(|(_, rotation)| rotation.head_size * heads == self.graph.width(b));
        let (unturned, rotation) = rope.unzip();
        Fused::Join(Join { a, norm, b: unturned.unwrap_or(b), rotation, heads, out })
    }

    fn product(&self, x: Value, finish: Finish) -> Fused {
        let (x, norm) = self.through_norm(x);
        Fused::Product(Product { x, norm, finish })
    }

    /// The mat-vec kernel applies a norm of whole rows, and so does the conversion of a prompt's input.
    fn through_norm(&self, value: Value) -> (Value, Option<Norm>) {
        let node = self.graph.node(value);
        match node.op {
            Op::RmsNorm { x, norm } if norm.gain.columns == node.width => (x, Some(norm)),
            _ => (value, None),
        }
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
