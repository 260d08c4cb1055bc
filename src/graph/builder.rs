//! Builds a graph, checking each shape on the way.

use super::{
    Activation, Experts, Graph, Heads, MAX_EXPERTS, MAX_TAPS, MAX_TOP_K, Node, Norm, Op, Pairing, Value, Weight,
};
use crate::{DType, Error, Result, error::require};

/// Far above any real model, and small enough that an index is exact in an `f32`.
const MAX_WIDTH: usize = 1 << 24;
const MAX_HEAD_SIZE: usize = 512;

/// Builds a [`Graph`]. The first wrong shape is reported by [`finish`](Self::finish), so that a
/// model reads as a list of formulas.
#[derive(Debug, Default)]
pub struct Builder {
    nodes: Vec<Node>,
    weights: usize,
    inputs: usize,
    /// Caches and recurrent states are numbered together.
    states: usize,
    block: usize,
    mistake: Option<Error>,
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a weight. Ids count up from zero.
    pub fn weight(&mut self, dtype: DType, rows: usize, columns: usize) -> Weight {
        self.weights += 1;
        Weight { id: self.weights - 1, dtype, rows, columns }
    }

    /// See [`Op::Input`]. Each call takes the next slot, counting up from zero.
    pub fn input(&mut self, width: usize) -> Value {
        self.inputs += 1;
        self.push(Op::Input { slot: self.inputs - 1 }, width)
    }

    /// See [`Op::Embed`].
    pub fn embed(&mut self, table: Weight) -> Value {
        self.push(Op::Embed { table, first: 0, vocabulary: table.rows }, table.columns)
    }

    /// See [`Op::RmsNorm`].
    pub fn rms_norm(&mut self, x: Value, norm: Norm) -> Value {
        self.push(Op::RmsNorm { x, norm }, self.width(x))
    }

    /// See [`Op::MatMul`].
    pub fn matmul(&mut self, x: Value, weight: Weight) -> Value {
        self.push(Op::MatMul { x, weight }, weight.rows)
    }

    /// See [`Op::Bias`].
    pub fn bias(&mut self, x: Value, bias: Weight) -> Value {
        self.push(Op::Bias { x, bias }, self.width(x))
    }

    /// See [`Op::Scale`].
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.push(Op::Scale { x, factor }, self.width(x))
    }

    /// See [`Op::Angles`].
    pub fn angles(&mut self, frequencies: &[f32], divisors: Option<Weight>, magnitude: f32) -> Value {
        self.push(Op::Angles { frequencies: frequencies.into(), divisors, magnitude }, 2 * frequencies.len())
    }

    /// See [`Op::Rope`].
    pub fn rope(&mut self, x: Value, angles: Value, head_size: usize, pairing: Pairing) -> Value {
        self.push(Op::Rope { x, angles, head_size, pairing }, self.width(x))
    }

    /// See [`Op::Attention`]. Each call takes the next cache, counting up from zero.
    pub fn attention(&mut self, q: Value, k: Value, v: Value, heads: Heads) -> Value {
        self.states += 1;
        self.push(Op::Attention { q, k, v, heads, cache: self.states - 1 }, self.width(q))
    }

    /// See [`Op::Gated`].
    pub fn gated(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        self.push(Op::Gated { gate, up, activation }, self.width(gate))
    }

    /// See [`Op::Add`].
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.push(Op::Add { a, b }, self.width(a))
    }

    /// See [`Op::TopK`].
    pub fn top_k(&mut self, x: Value, count: usize) -> Value {
        self.push(Op::TopK { x, count }, count.saturating_mul(2))
    }

    /// See [`Op::Route`].
    pub fn route(&mut self, x: Value, count: usize, normalise: bool) -> Value {
        self.push(Op::Route { x, count, normalise }, count.saturating_mul(2))
    }

    /// See [`Op::Mixture`].
    pub fn mixture(&mut self, x: Value, routes: Value, experts: Experts) -> Value {
        self.push(Op::Mixture { x, routes, experts }, experts.down.rows / experts.count.max(1))
    }

    /// See [`Op::Multiply`].
    pub fn multiply(&mut self, a: Value, b: Value) -> Value {
        self.push(Op::Multiply { a, b }, self.width(a))
    }

    /// See [`Op::Convolve`]. Each call takes the next number, from the same count as caches do.
    pub fn convolve(&mut self, x: Value, taps: Weight) -> Value {
        self.states += 1;
        self.push(Op::Convolve { x, taps, state: self.states - 1 }, self.width(x))
    }

    /// See [`Op::RouteSigmoid`].
    pub fn route_sigmoid(&mut self, x: Value, bias: Weight, count: usize, normalise: bool) -> Value {
        self.push(Op::RouteSigmoid { x, bias, count, normalise }, count.saturating_mul(2))
    }

    /// The graph, whose output is the last value built.
    pub fn finish(self) -> Result<Graph> {
        require!(!self.nodes.is_empty(), "a graph needs at least one operation");
        let outputs = vec![Value(self.nodes.len() - 1)];
        self.mistake.map_or(Ok(Graph { nodes: self.nodes, outputs }), Err)
    }

    pub(crate) fn next_block(&mut self) {
        self.block += 1;
    }

    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn width(&self, value: Value) -> usize {
        self.nodes.get(value.0).map_or(0, |node| node.width)
    }

    fn push(&mut self, op: Op, width: usize) -> Value {
        if self.mistake.is_none() {
            self.mistake = self.check(&op, width).err();
        }
        self.nodes.push(Node { op, width, block: self.block });
        Value(self.nodes.len() - 1)
    }

    fn check(&self, op: &Op, width: usize) -> Result<()> {
        require!(op.inputs().iter().all(|value| value.0 < self.nodes.len()), "{op:?} reads a value of another graph");
        require!((1..=MAX_WIDTH).contains(&width), "a width must be from 1 to {MAX_WIDTH}, not {width}");
        let fits = |value, expected| {
            let found = self.width(value);
            require!(found == expected, "{op:?} needs an input of width {expected}, not {found}");
            Ok(())
        };
        match *op {
            Op::Input { .. } | Op::Angles { divisors: None, .. } => {}
            Op::Embed { table, .. } => check_matrix(table)?,
            Op::RmsNorm { norm: Norm { gain, .. }, .. } => {
                check_vector(gain)?;
                check_matrix(gain)?;
                require!(width.is_multiple_of(gain.columns), "a gain of {} cannot norm {width} columns", gain.columns);
            }
            Op::MatMul { x, weight } => check_matrix(weight).and(fits(x, weight.columns))?,
            Op::Bias { x, bias } => check_vector(bias).and(fits(x, bias.columns))?,
            Op::Scale { factor, .. } => require!(factor.is_normal(), "{factor} cannot be a scale"),
            Op::Angles { divisors: Some(divisors), .. } => {
                check_vector(divisors)?;
                require!(2 * divisors.columns == width, "each rotary frequency needs one divisor");
            }
            Op::Rope { angles, head_size, .. } => {
                let rotated = self.width(angles);
                require!(
                    head_size % 2 == 0
                        && rotated.is_multiple_of(2)
                        && rotated <= head_size
                        && width.is_multiple_of(head_size),
                    "cannot rotate {rotated} dimensions in heads of {head_size}, in a width of {width}"
                );
            }
            Op::Attention { q, k, v, heads, .. } => {
                let Heads { queries, keys, size, .. } = heads;
                require!(
                    size % 8 == 0 && size <= MAX_HEAD_SIZE,
                    "a head size must be a multiple of 8 up to {MAX_HEAD_SIZE}, not {size}"
                );
                require!(heads.window.is_none_or(|it| (1..=MAX_WIDTH).contains(&it)), "{heads:?} has no usable window");
                require!(queries.is_multiple_of(keys), "{queries} query heads cannot share {keys} key heads");
                fits(q, queries.saturating_mul(size))?;
                fits(k, heads.cache_width()).and(fits(v, heads.cache_width()))?;
            }
            Op::Gated { up: other, .. } | Op::Add { b: other, .. } | Op::Multiply { b: other, .. } => {
                fits(other, width)?
            }
            Op::TopK { x, count } | Op::Route { x, count, .. } => check_selection(count, self.width(x))?,
            Op::RouteSigmoid { x, bias, count, .. } => {
                check_selection(count, self.width(x))?;
                check_vector(bias).and(fits(x, bias.columns))?;
            }
            Op::Convolve { taps, .. } => {
                check_vector(taps)?;
                require!(
                    taps.columns.is_multiple_of(width) && (2..=MAX_TAPS).contains(&(taps.columns / width)),
                    "a convolution needs 2 to {MAX_TAPS} taps for each of {width} columns, not {} in all",
                    taps.columns
                );
            }
            Op::Mixture { x, routes, experts } => {
                let Experts { gate, up, down, count, first, total, .. } = experts;
                experts.stacks().into_iter().try_for_each(check_matrix)?;
                require!(
                    (1..=total).contains(&count) && total <= MAX_EXPERTS && first < total,
                    "a layer can have from 1 to {MAX_EXPERTS} experts, not {count} of {total}"
                );
                require!(
                    [gate.rows, up.rows, down.rows] == [down.columns, down.columns, width].map(|rows| count * rows),
                    "the stacks of {experts:?} do not fit each other"
                );
                fits(x, gate.columns).and(fits(x, up.columns))?;
                fits(routes, self.width(routes).next_multiple_of(2).min(2 * MAX_TOP_K))?;
            }
        }
        Ok(())
    }
}

fn check_selection(count: usize, width: usize) -> Result<()> {
    let most = MAX_TOP_K.min(width);
    require!(count <= most, "top-k can select at most {most} here, not {count}");
    Ok(())
}

fn check_matrix(Weight { dtype, rows, columns, .. }: Weight) -> Result<()> {
    let multiple = dtype.block_weights().max(4);
    require!(
        (1..=MAX_WIDTH).contains(&rows) && (1..=MAX_WIDTH).contains(&columns) && columns % multiple == 0,
        "a {dtype} weight cannot have {rows} rows of {columns}: a row must be a multiple of {multiple}"
    );
    Ok(())
}

fn check_vector(Weight { dtype, rows, .. }: Weight) -> Result<()> {
    require!(rows == 1 && dtype.suits_vectors(), "a vector must be one row of F32, F16 or BF16, not {rows} of {dtype}");
    Ok(())
}
