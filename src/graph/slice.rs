//! Cuts a graph down to some terms of its sums, so that each of several devices can compute a part of them.

use std::ops::Range;

use super::{Graph, Op, Value, Weight};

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
            Op::Mixture { experts, .. } => Some(Terms { count: experts.count, grain: 1 }),
            Op::MatMul { x, weight } => {
                let grain = lcm(self.column_grain(x, readers), weight.dtype.block_weights());
                Some(Terms { count: weight.columns, grain })
            }
            no_sums!() => None,
        }
    }

    /// Makes `sum`, which has [`terms`](Self::terms), one over only these.
    pub(crate) fn keep_terms(&mut self, sum: Value, kept: Range<usize>, cut: CutWeight<'_>) {
        self.nodes[sum.0].op = match self.node(sum).op {
            Op::Embed { table, vocabulary, .. } => {
                Op::Embed { first: kept.start, table: cut(table, kept, 0..table.columns), vocabulary }
            }
            Op::Mixture { x, routes, experts: all } => {
                let mut experts = all.resized(kept.start, kept.len());
                [experts.gate, experts.up, experts.down] = all.stacks().map(|stack| {
                    let each = stack.rows / all.count;
                    cut(stack, kept.start * each..kept.end * each, 0..stack.columns)
                });
                Op::Mixture { x, routes, experts }
            }
            Op::MatMul { x, weight } => {
                self.keep_columns(x, kept.clone(), cut);
                Op::MatMul { x, weight: cut(weight, 0..weight.rows, kept) }
            }
            no_sums!() => return,
        };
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
        match self.node(value).op {
            // Another reader may need other columns.
            _ if readers[value.0] > 1 => width,
            Op::MatMul { .. } => 1,
            Op::Bias { x, .. } | Op::Scale { x, .. } | Op::Convolve { x, .. } => grain(x),
            Op::RmsNorm { x, norm } => lcm(grain(x), norm.gain.columns),
            Op::Rope { x, head_size, .. } => lcm(grain(x), head_size),
            Op::Gated { gate: a, up: b, .. } | Op::Add { a, b } | Op::Multiply { a, b } => lcm(grain(a), grain(b)),
            Op::Attention { q, k, v, heads, .. } => {
                // Whole key heads, each with its queries.
                let of_keys = lcm(heads.size, lcm(grain(k), grain(v)));
                lcm(grain(q), of_keys * (heads.queries / heads.keys))
            }
            indivisible!() => width,
        }
    }

    /// Makes `value` only these of its columns, and so on back to the products that it comes from. They are
    /// whole multiples of its grain.
    pub(crate) fn keep_columns(&mut self, value: Value, kept: Range<usize>, cut: CutWeight<'_>) {
        let mut node = self.node(value).clone();
        let width = std::mem::replace(&mut node.width, kept.len());
        if kept.len() == width {
            return;
        }
        match &mut node.op {
            Op::MatMul { weight, .. } => *weight = cut(*weight, kept, 0..weight.columns),
            Op::Bias { x, bias: vector } | Op::Convolve { x, taps: vector, .. } => {
                let each = vector.columns / width;
                *vector = cut(*vector, 0..1, kept.start * each..kept.end * each);
                self.keep_columns(*x, kept, cut);
            }
            Op::RmsNorm { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } => self.keep_columns(*x, kept, cut),
            Op::Gated { gate: a, up: b, .. } | Op::Add { a, b } | Op::Multiply { a, b } => {
                self.keep_columns(*a, kept.clone(), cut);
                self.keep_columns(*b, kept, cut);
            }
            Op::Attention { q, k, v, heads, .. } => {
                let group = heads.queries / heads.keys;
                heads.queries = kept.len() / heads.size;
                heads.keys = heads.queries / group;
                self.keep_columns(*k, kept.start / group..kept.end / group, cut);
                self.keep_columns(*v, kept.start / group..kept.end / group, cut);
                self.keep_columns(*q, kept, cut);
            }
            indivisible!() => unreachable!("its grain is its width"),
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
            | Op::Mixture { .. }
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
