//! Builds a graph, checking each shape on the way.

use super::{
    Activation, Attend, AttentionForm, Experts, Function, Graph, Heads, NgramHash, Node, Norm, Op, Pairing, Recurrence,
    SelectBlocks, Value, Weight, check::Candidate,
};
use crate::{DType, Error, Result, error::require};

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
        let cache = self.next_state();
        self.push(Op::Attention { q, k, v, heads, cache }, self.width(q))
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

    /// See [`Op::Mixture`], or [`Op::AdjustedMixture`] if the experts have adjustments.
    pub fn mixture(&mut self, x: Value, routes: Value, experts: Experts) -> Value {
        self.push(Self::mixture_of(x, routes, experts), experts.down.rows / experts.count.max(1))
    }

    pub(super) fn mixture_of(x: Value, routes: Value, experts: Experts) -> Op {
        match experts.tables().next() {
            Some(_) => Op::AdjustedMixture { x, routes, experts },
            None => Op::Mixture { x, routes, experts },
        }
    }

    /// See [`Op::Multiply`].
    pub fn multiply(&mut self, a: Value, b: Value) -> Value {
        self.push(Op::Multiply { a, b }, self.width(a))
    }

    /// See [`Op::Convolve`]. Each call takes the next number, from the same count as caches do.
    pub fn convolve(&mut self, x: Value, taps: Weight) -> Value {
        let state = self.next_state();
        self.push(Op::Convolve { x, taps, state }, self.width(x))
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
            self.mistake = Candidate { nodes: &self.nodes, op: &op, width }.check().err();
        }
        self.nodes.push(Node { op, width, block: self.block });
        Value(self.nodes.len() - 1)
    }

    fn next_state(&mut self) -> usize {
        self.states += 1;
        self.states - 1
    }
}

/// The operations that only the crate's own architectures build.
impl Builder {
    /// Takes the next cache. `v` is `None` under [`AttentionForm::latent`].
    pub(crate) fn attend(&mut self, [q, k]: [Value; 2], v: Option<Value>, heads: Heads, form: AttentionForm) -> Value {
        match v {
            // A backend that knows only the plain operation can run this.
            Some(v) if form == AttentionForm::default() => self.attention(q, k, v, heads),
            _ => {
                let cache = self.next_state();
                self.push_attention(Attend { q, k: Some(k), v, blocks: None, heads, form, cache })
            }
        }
    }

    /// `blocks` is from [`select_blocks`](Self::select_blocks).
    pub(crate) fn attend_to_blocks(&mut self, [q, k, v]: [Value; 3], heads: Heads, blocks: Value) -> Value {
        let block_rows = if let Op::SelectBlocks(select) = self.nodes[blocks.0].op { select.block_rows } else { 0 };
        let form = AttentionForm { block_rows, ..AttentionForm::default() };
        let cache = self.next_state();
        self.push_attention(Attend { q, k: Some(k), v: Some(v), blocks: Some(blocks), heads, form, cache })
    }

    /// Attends over the cache of the `earlier` attention.
    pub(crate) fn attend_again(&mut self, q: Value, heads: Heads, earlier: Value) -> Value {
        let cache = self.nodes[earlier.0].op.cache().map_or(usize::MAX, |(number, _)| number);
        self.push_attention(Attend { q, k: None, v: None, blocks: None, heads, form: AttentionForm::default(), cache })
    }

    pub(crate) fn select_blocks(&mut self, [q, k]: [Value; 2], heads: Heads, block_rows: usize, count: usize) -> Value {
        let cache = self.next_state();
        self.push(Op::SelectBlocks(SelectBlocks { q, k, heads, block_rows, count, cache }), count)
    }

    /// Gives `recurrence` the next state.
    pub(crate) fn recur(&mut self, recurrence: Recurrence) -> Value {
        let state = self.next_state();
        self.push(Op::Recur(Recurrence { state, ..recurrence }), self.width(recurrence.v))
    }

    pub(crate) fn route_groups(
        &mut self,
        x: Value,
        bias: Option<Weight>,
        count: usize,
        normalise: bool,
        [kept_groups, groups]: [usize; 2],
    ) -> Value {
        self.push(Op::RouteGroups { x, bias, count, normalise, groups, kept_groups }, count.saturating_mul(2))
    }

    pub(crate) fn reroute(&mut self, routes: Value, table: Weight) -> Value {
        self.push(Op::Reroute { routes, table }, self.width(routes))
    }

    pub(crate) fn gain(&mut self, x: Value, gain: Weight) -> Value {
        self.push(Op::Gain { x, gain }, self.width(x))
    }

    pub(crate) fn map(&mut self, x: Value, function: Function) -> Value {
        self.push(Op::Map { x, function }, self.width(x))
    }

    pub(crate) fn broadcast(&mut self, x: Value, each: usize, times: usize) -> Value {
        self.push(Op::Broadcast { x, each, times }, self.width(x).saturating_mul(each).saturating_mul(times))
    }

    pub(crate) fn reduce(&mut self, x: Value, each: usize, times: usize) -> Value {
        self.push(Op::Reduce { x, each, times }, self.width(x) / each.saturating_mul(times).max(1))
    }

    pub(crate) fn join(&mut self, a: Value, b: Value, heads: usize) -> Value {
        self.push(Op::Join { a, b, heads }, self.width(a).saturating_add(self.width(b)))
    }

    pub(crate) fn matmul_heads(&mut self, x: Value, weight: Weight, heads: usize) -> Value {
        self.push(Op::MatMulHeads { x, weight, heads }, weight.rows)
    }

    pub(crate) fn embed_ngrams(&mut self, tokens: Value, table: Weight, hash: NgramHash) -> Value {
        let width = hash.heads.len().saturating_mul(table.columns);
        self.push(Op::EmbedNgrams { tokens, table, hash: hash.into() }, width)
    }

    fn push_attention(&mut self, attend: Attend) -> Value {
        self.push(Op::Attend(attend), attend.heads.queries.saturating_mul(attend.value_size()))
    }
}
