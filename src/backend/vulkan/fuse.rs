//! Joins the nodes of a graph into the larger steps that kernels carry out.

use super::steps::{
    Adjustment, Attention, Convolution, Finish, Fused, Mixture, NewHeads, Outlet, Product, Rotation, Router, Target,
};
use crate::graph::{Graph, Heads, Norm, Op, RowSource, Value, Weight};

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
    reversed.into_iter().rev().collect()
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
        let outlet = Outlet { scale: 1.0, residual: None, out };
        let fused = match *op {
            Op::Add { a, b } => [(b, a), (a, b)].into_iter().find_map(|(x, residual)| {
                self.draining(self.private(x)?, Outlet { residual: Some(residual), ..outlet })
            }),
            Op::Gated { gate, up, activation } => {
                let products = self.private_product(gate).zip(self.private_product(up));
                let alike = products.filter(|((x, gate), (other_x, up))| x == other_x && gate.dtype == up.dtype);
                alike.map(|((x, gate), (_, up))| self.product(x, Finish::Gate { gate, up, activation, out }))
            }
            Op::Attention { q, k, v, heads, cache } => {
                let mut steps = self.heads([q, k, v], heads, cache).unwrap_or_default();
                if steps.is_empty() || self.cache_writes == CacheWrites::Separate {
                    steps.push(Fused::Store { k, v, heads, cache });
                }
                let absorbed = steps.last().and_then(|step| self.as_new_heads(step));
                steps.truncate(steps.len() - usize::from(absorbed.is_some()));
                let (raw_q, new_heads) = absorbed.unzip();
                steps.push(Fused::Attend(Attention { q: raw_q.unwrap_or(q), new_heads, heads, cache, out }));
                return steps;
            }
            Op::Convolve { .. } => self.convolution(op, None, out),
            Op::Multiply { a, b } => {
                [(b, a), (a, b)].into_iter().find_map(|(x, gate)| self.convolution(self.private(x)?, Some(gate), out))
            }
            Op::Scale { .. } | Op::MatMul { .. } | Op::RmsNorm { .. } | Op::Mixture { .. } => self.draining(op, outlet),
            Op::Input { .. }
            | Op::Embed { .. }
            | Op::Bias { .. }
            | Op::Angles { .. }
            | Op::Rope { .. }
            | Op::TopK { .. }
            | Op::Route { .. }
            | Op::RouteSigmoid { .. } => None,
        };
        vec![fused.unwrap_or(Fused::Node(out))]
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
        match *op {
            Op::Scale { x, factor } if outlet.scale == 1.0 => {
                self.draining(self.private(x)?, Outlet { scale: factor, ..outlet })
            }
            Op::MatMul { x, weight } => Some(self.product(x, Finish::Store { weight, outlet })),
            Op::RmsNorm { x, norm } => Some(Fused::Norm { x, norm, outlet }),
            Op::Mixture { x, routes, experts } => {
                let (x, norm) = self.through_norm(x);
                let router = match self.private(routes) {
                    Some(&Op::Route { x: logits, normalise, .. }) => Some(Router { logits, normalise }),
                    _ => None,
                };
                Some(Fused::Mixture(Mixture { x, norm, routes, router, experts, outlet }))
            }
            _ => None,
        }
    }

    /// Takes queries, keys and values to where attention reads them: in the product if it can, and
    /// else in one step after it.
    fn heads(&self, [q, k, v]: [Value; 3], heads: Heads, cache: usize) -> Option<Vec<Fused>> {
        let ((unturned_q, rotation), (unturned_k, k_rotation)) = (self.private_rope(q)?, self.private_rope(k)?);
        if rotation != k_rotation || rotation.head_size != heads.size {
            return None;
        }
        let (raw, adjustment) = self.adjusted([unturned_q, unturned_k, v], heads.size);
        let targets = match self.cache_writes {
            CacheWrites::Fused => [Target::Value(q), Target::Keys, Target::Values],
            CacheWrites::Separate => [q, k, v].map(Target::Value),
        };
        let product = |targets: [Target; 3], rotation| {
            let [(x, to_q), (k_x, to_k), (v_x, to_v)] =
                [self.private_product(raw[0])?, self.private_product(raw[1])?, self.private_product(raw[2])?];
            let parts = [(to_q, targets[0]), (to_k, targets[1]), (to_v, targets[2])];
            ([k_x, v_x] == [x, x]).then(|| self.product(x, Finish::Heads { parts, rotation, heads, cache }))
        };
        if let (Adjustment::None, Some(product)) = (adjustment, product(targets, Some(rotation))) {
            return Some(vec![product]);
        }
        let biased = raw[2] != v;
        let values = if biased { Target::Value(raw[2]) } else { targets[2] };
        let product = product([Target::Value(raw[0]), Target::Value(raw[1]), values], None);
        let takes_values = biased || (product.is_none() && self.cache_writes == CacheWrites::Fused);
        let parts = raw.into_iter().zip(targets).take(2 + usize::from(takes_values)).collect();
        Some(product.into_iter().chain([Fused::FinishHeads { parts, adjustment, rotation, heads, cache }]).collect())
    }

    /// The raw queries, and the rest of what attention needs, if it can do the work of `step` itself. It
    /// can for a single token, whose key no other query needs, where each head has a norm of its own.
    fn as_new_heads(&self, step: &Fused) -> Option<(Value, NewHeads)> {
        let &Fused::FinishHeads { ref parts, adjustment: Adjustment::Norms(norms), rotation, heads, .. } = step else {
            return None;
        };
        let [(q, _), (k, Target::Keys)] = parts[..] else { return None };
        let by_head = norms.iter().all(|norm| norm.gain.columns == heads.size);
        // A lane holds eight dimensions, and turns all or none of them.
        let in_eights = self.graph.width(rotation.angles).is_multiple_of(8);
        (self.tokens == 1 && by_head && in_eights).then_some((q, NewHeads { k, norms, rotation }))
    }

    /// The values before the biases or norms that one kernel can apply to them all.
    fn adjusted(&self, [q, k, v]: [Value; 3], head_size: usize) -> ([Value; 3], Adjustment) {
        let whole = |value, norm: Norm| norm.gain.columns == self.graph.width(value);
        match [q, k, v].map(|value| self.private(value)) {
            [
                Some(&Op::Bias { x: q, bias: a }),
                Some(&Op::Bias { x: k, bias: b }),
                Some(&Op::Bias { x: v, bias: c }),
            ] if [b.dtype, c.dtype] == [a.dtype; 2] => ([q, k, v], Adjustment::Biases([a, b, c])),
            [Some(&Op::RmsNorm { x: q, norm: a }), Some(&Op::RmsNorm { x: k, norm: b }), _]
                if (a.gain.dtype, a.epsilon, a.plus_one) == (b.gain.dtype, b.epsilon, b.plus_one)
                    && ([a, b].map(|it| it.gain.columns) == [head_size; 2] || whole(q, a) && whole(k, b)) =>
            {
                ([q, k, v], Adjustment::Norms([a, b]))
            }
            _ => ([q, k, v], Adjustment::None),
        }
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
