//! Cuts a graph down to some terms of its sums, so that each of several devices can compute a part of them.

use std::ops::Range;

use super::{Attend, Graph, Heads, Op, Recurrence, Value, Weight};

/// Returns the weight that stands for these rows and columns of another.
pub(crate) type CutWeight<'a> = &'a mut dyn FnMut(Weight, Range<usize>, Range<usize>) -> Weight;

/// What a value is a sum over: tokens of a table, experts, or the columns of a product's input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub count: usize,
    /// The fewest that can be computed apart from the others.
    pub grain: usize,
}

impl Graph {
    /// `None` if `sum` is none. `readers` is from [`readers`](Self::readers).
    pub(crate) fn terms(&self, sum: Value, readers: &[usize]) -> Option<Terms> {
        match self.node(sum).op {
            Op::Embed { table, .. } => Some(Terms { count: table.rows, grain: 1 }),
            Op::Mixture { experts, .. } | Op::AdjustedMixture { experts, .. } => {
                Some(Terms { count: experts.count, grain: 1 })
            }
            Op::MatMul { x, weight } => {
                let grain = lcm(self.column_grain(x, readers), weight.dtype.block_weights());
                Some(Terms { count: weight.columns, grain })
            }
            no_sums!() => None,
        }
    }

    /// Makes `sum`, which has [`terms`](Self::terms), one over only these.
    pub(crate) fn keep_terms(&mut self, sum: Value, kept: Range<usize>, cut: CutWeight<'_>) {
        let mut op = self.node(sum).op.clone();
        match &mut op {
            Op::Embed { table, first, .. } => {
                *first = kept.start;
                *table = cut(*table, kept, 0..table.columns);
            }
            Op::Mixture { experts, .. } | Op::AdjustedMixture { experts, .. } => {
                let count = experts.count;
                let own_rows = |stack: Weight| {
                    let each = stack.rows / count;
                    cut(stack, kept.start * each..kept.end * each, 0..stack.columns)
                };
                *experts = experts.map_stacks(own_rows);
                experts.first = kept.start;
                experts.count = kept.len();
            }
            Op::MatMul { x, weight } => {
                self.keep_columns(*x, kept.clone(), cut);
                *weight = cut(*weight, 0..weight.rows, kept);
            }
            no_sums!() => return,
        }
        self.nodes[sum.0].op = op;
    }

    /// Whether `value` only adds up and scales these `sums`, so that its parts add up as theirs do.
    pub(crate) fn is_linear_in(&self, value: Value, sums: &[Value]) -> bool {
        let op = &self.node(value).op;
        let is_linear = matches!(op, Op::Add { .. } | Op::Scale { .. });
        sums.contains(&value) || is_linear && op.inputs().into_iter().all(|input| self.is_linear_in(input, sums))
    }

    /// Takes all sums but the `kept` out of `value`, which is linear in them. Returns whether any is left.
    /// What is not becomes an input, and so needs no weights.
    pub(crate) fn keep_sums(&mut self, value: Value, kept: &[Value]) -> bool {
        if kept.contains(&value) {
            return true;
        }
        let op = &self.node(value).op;
        let operands = if matches!(op, Op::Add { .. } | Op::Scale { .. }) { op.inputs() } else { Vec::new() };
        let left = Vec::from_iter(operands.iter().copied().filter(|&operand| self.keep_sums(operand, kept)));
        match left[..] {
            [] => self.nodes[value.0].op = Op::Input { slot: 0 },
            [x] if operands.len() == 2 => self.nodes[value.0].op = Op::Scale { x, factor: 1.0 },
            _ => {}
        }
        !left.is_empty()
    }

    /// The fewest columns of `value` that can be computed without the others.
    fn column_grain(&self, value: Value, readers: &[usize]) -> usize {
        let width = self.width(value);
        let grain = |input: Value| self.column_grain(input, readers);
        let whole_heads = |input: Value, heads: usize| self.head_grain(input, heads, readers);
        match self.node(value).op {
            // Another reader may need other columns.
            _ if readers[value.0] > 1 => width,
            Op::MatMul { .. } => 1,
            Op::Bias { x, .. }
            | Op::Gain { x, .. }
            | Op::Scale { x, .. }
            | Op::Map { x, .. }
            | Op::Convolve { x, .. } => grain(x),
            Op::RmsNorm { x, norm } => lcm(grain(x), norm.gain.columns),
            Op::Rope { x, head_size, .. } => lcm(grain(x), head_size),
            Op::Gated { gate: a, up: b, .. } | Op::Add { a, b } | Op::Multiply { a, b } => lcm(grain(a), grain(b)),
            // One number serves any columns.
            Op::Broadcast { x, .. } if self.width(x) == 1 => 1,
            Op::Join { a, b, heads } => lcm(whole_heads(a, heads), whole_heads(b, heads)) * (width / heads),
            Op::MatMulHeads { x, heads, .. } => whole_heads(x, heads) * (width / heads),
            Op::Attention { q, k, v, heads, .. } => {
                self.attention_grain(q, &[k, v], heads, readers) * (width / heads.queries)
            }
            // All heads share one latent, which every device caches for itself.
            Op::Attend(Attend { q, heads, form, .. }) if heads.keys == 1 && form.latent.is_some() => {
                whole_heads(q, heads.queries) * (width / heads.queries)
            }
            Op::Attend(Attend { q, k, v, heads, .. }) => {
                let fresh = Vec::from_iter(k.into_iter().chain(v));
                self.attention_grain(q, &fresh, heads, readers) * (width / heads.queries)
            }
            Op::Recur(Recurrence { q, k, v, gate, step, rule, shape, .. }) => {
                let by_head = [v, gate, step].into_iter().chain(rule.beta()).map(|it| whole_heads(it, shape.heads));
                let of_keys = match shape.interleaved {
                    // Any run of heads needs every key head, so each device computes them all.
                    true => shape.key_heads,
                    false => lcm(whole_heads(q, shape.key_heads), whole_heads(k, shape.key_heads)) * shape.group(),
                };
                by_head.fold(of_keys, lcm) * shape.value_size
            }
            Op::Broadcast { .. } | indivisible!() => width,
        }
    }

    /// The fewest of the `heads` of `value` that can be computed without the others.
    fn head_grain(&self, value: Value, heads: usize, readers: &[usize]) -> usize {
        let size = self.width(value) / heads;
        lcm(self.column_grain(value, readers), size) / size
    }

    /// In query heads: whole key heads, each with its queries.
    fn attention_grain(&self, q: Value, fresh: &[Value], heads: Heads, readers: &[usize]) -> usize {
        let of_keys = fresh.iter().map(|&value| self.head_grain(value, heads.keys, readers)).fold(1, lcm);
        lcm(self.head_grain(q, heads.queries, readers), of_keys * (heads.queries / heads.keys))
    }

    /// Makes `value` only these of its columns, and so on back to the products that it comes from. They are
    /// whole multiples of its grain.
    pub(crate) fn keep_columns(&mut self, value: Value, kept: Range<usize>, cut: CutWeight<'_>) {
        let mut node = self.node(value).clone();
        let width = std::mem::replace(&mut node.width, kept.len());
        if kept.len() == width {
            return;
        }
        // The same part of anything else that is laid out head by head, or column by column.
        let part_of = |whole: usize| kept.start * whole / width..kept.end * whole / width;
        let mut inputs = Vec::new();
        match &mut node.op {
            Op::MatMul { weight, .. } => *weight = cut(*weight, kept.clone(), 0..weight.columns),
            Op::Bias { x, bias: vector } | Op::Gain { x, gain: vector } | Op::Convolve { x, taps: vector, .. } => {
                *vector = cut(*vector, 0..1, part_of(vector.columns));
                inputs.push(*x);
            }
            Op::RmsNorm { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } | Op::Map { x, .. } => inputs.push(*x),
            Op::Gated { gate: a, up: b, .. } | Op::Add { a, b } | Op::Multiply { a, b } => inputs.extend([*a, *b]),
            Op::Broadcast { each, times, .. } => (*each, *times) = (kept.len(), 1),
            Op::Join { a, b, heads } => {
                *heads = part_of(*heads).len();
                inputs.extend([*a, *b]);
            }
            Op::MatMulHeads { x, weight, heads } => {
                *heads = part_of(*heads).len();
                *weight = cut(*weight, kept.clone(), 0..weight.columns);
                inputs.push(*x);
            }
            Op::Attention { q, k, v, heads, .. } => {
                heads.queries = part_of(heads.queries).len();
                heads.keys = part_of(heads.keys).len();
                inputs.extend([*k, *v, *q]);
            }
            Op::Attend(Attend { q, k, v, heads, form, .. }) => {
                form.sinks = form.sinks.map(|sinks| cut(sinks, 0..1, part_of(sinks.columns)));
                heads.queries = part_of(heads.queries).len();
                inputs.push(*q);
                if heads.keys > 1 {
                    heads.keys = part_of(heads.keys).len();
                    inputs.extend(k.iter().chain(&*v));
                }
            }
            Op::Recur(Recurrence { q, k, v, gate, step, rule, shape, parameters, .. }) => {
                *parameters = cut(*parameters, 0..1, part_of(parameters.columns));
                shape.heads = part_of(shape.heads).len();
                inputs.extend([*v, *gate, *step].into_iter().chain(rule.beta()));
                if !shape.interleaved {
                    shape.key_heads = part_of(shape.key_heads).len();
                    inputs.extend([*q, *k]);
                }
            }
            indivisible!() => unreachable!("its grain is its width"),
        }
        for input in inputs {
            self.keep_columns(input, part_of(self.width(input)), cut);
        }
        self.nodes[value.0] = node;
    }
}

/// The operations that have no terms.
macro_rules! no_sums {
    () => {
        Op::Input { .. }
            | Op::RmsNorm { .. }
            | Op::Bias { .. }
            | Op::Scale { .. }
            | Op::Angles { .. }
            | Op::Rope { .. }
            | Op::Attention { .. }
            | Op::Gated { .. }
            | Op::Add { .. }
            | Op::TopK { .. }
            | Op::Route { .. }
            | Op::Multiply { .. }
            | Op::Convolve { .. }
            | Op::RouteSigmoid { .. }
            | Op::RouteGroups { .. }
            | Op::Reroute { .. }
            | Op::Gain { .. }
            | Op::Map { .. }
            | Op::Broadcast { .. }
            | Op::Reduce { .. }
            | Op::Join { .. }
            | Op::MatMulHeads { .. }
            | Op::Attend(_)
            | Op::SelectBlocks(_)
            | Op::Recur(_)
            | Op::EmbedNgrams { .. }
    };
}
use no_sums;

/// The operations that compute all their columns or none.
macro_rules! indivisible {
    () => {
        Op::Input { .. }
            | Op::Embed { .. }
            | Op::Angles { .. }
            | Op::TopK { .. }
            | Op::Route { .. }
            | Op::RouteSigmoid { .. }
            | Op::RouteGroups { .. }
            | Op::Reroute { .. }
            | Op::Mixture { .. }
            | Op::AdjustedMixture { .. }
            | Op::Reduce { .. }
            | Op::SelectBlocks(_)
            | Op::EmbedNgrams { .. }
    };
}
use indivisible;

/// The least common multiple.
pub(crate) fn lcm(a: usize, b: usize) -> usize {
    let mut divisor = a;
    let mut remainder = b;
    while remainder > 0 {
        (divisor, remainder) = (remainder, divisor % remainder);
    }
    a / divisor * b
}
