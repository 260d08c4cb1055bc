//! The operations, and the plain data that describes them.

use std::{ops::Range, sync::Arc};

use super::{Attend, Experts, Recurrence, Rule, SelectBlocks, Value};
use crate::DType;

/// The most that [`Op::TopK`] and [`Op::Route`] select.
pub(crate) const MAX_TOP_K: usize = 64;
/// The most taps of a convolution, for each column.
pub(crate) const MAX_TAPS: usize = 16;
/// The most experts in a layer.
pub(crate) const MAX_EXPERTS: usize = 1024;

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

/// `x / sqrt(mean(x²) + epsilon) * gain`, over each run of as many columns as `gain` has.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norm {
    /// A vector.
    pub gain: Weight,
    /// Keeps the root above zero.
    pub epsilon: f32,
    /// Whether one is added to each gain first.
    pub plus_one: bool,
}

impl Norm {
    /// A norm that takes its gains as they are.
    pub fn new(gain: Weight, epsilon: f32) -> Self {
        Self { gain, epsilon, plus_one: false }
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

/// What a gate goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
    /// `sigmoid(x)`.
    Sigmoid,
    /// `max(x, 0)`.
    Relu,
    /// `x * sigmoid(1.702 * x)`, with `x` at most 7. What it gates is clamped to ±7, and then has one added.
    ClampedSilu,
}

/// A function of one number.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Function {
    /// `x * sigmoid(x)`.
    Silu,
    /// `max(x, 0)²`.
    ReluSquared,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    /// The root of `max(|x|, 1e-6)`, with the sign of `x`.
    SignedRoot,
}

/// How [`Op::EmbedNgrams`] finds its rows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NgramHash {
    /// For the token itself, and then for each earlier one. An n-gram's hash is the exclusive or of the products.
    pub multipliers: Vec<u64>,
    /// The rows of each head, among which the hash's remainder chooses. The first heads are for pairs of tokens,
    /// as many more for triples, and so on.
    pub heads: Vec<Range<usize>>,
    /// No n-gram reaches past this token. It stands for all that came before it, or before the sequence.
    pub end_token: u32,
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
    /// How many positions a query sees, its own included. `None` is all.
    pub window: Option<usize>,
}

impl Heads {
    /// Heads that see all earlier positions, with the usual scale: one over the root of `size`.
    pub fn new(queries: usize, keys: usize, size: usize) -> Self {
        Self { queries, keys, size, scale: (size as f32).sqrt().recip(), window: None }
    }

    /// Numbers in one position's keys, and in its values.
    pub fn cache_width(&self) -> usize {
        self.keys * self.size
    }

    /// The rows that a cache needs for steps of up to `tokens` tokens within `context` positions.
    pub fn cache_rows(&self, context: usize, tokens: usize) -> usize {
        self.window.map_or(context, |window| context.min(window.saturating_add(tokens) - 1))
    }
}

/// One operation. [`Builder`](super::Builder) has a method of the same name for most.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Op {
    /// The rows in this `slot` of [`Bindings::inputs`](crate::backend::Bindings::inputs).
    #[non_exhaustive]
    Input { slot: usize },
    /// For each token, its row of `table`, which starts at token `first` of the `vocabulary`. A token
    /// outside the table gives zeros.
    #[non_exhaustive]
    Embed { table: Weight, first: usize, vocabulary: usize },
    /// `x` through `norm`.
    #[non_exhaustive]
    RmsNorm { x: Value, norm: Norm },
    /// `x` times the transpose of `weight`.
    #[non_exhaustive]
    MatMul { x: Value, weight: Weight },
    /// `x` plus the vector `bias`.
    #[non_exhaustive]
    Bias { x: Value, bias: Weight },
    /// `x * factor`.
    #[non_exhaustive]
    Scale { x: Value, factor: f32 },
    /// The cosine and sine, side by side, of `position * frequencies[i] / divisors[i]`, each times
    /// `magnitude`.
    #[non_exhaustive]
    Angles { frequencies: Arc<[f32]>, divisors: Option<Weight>, magnitude: f32 },
    /// Turns the leading dimensions of each head of `x` by `angles`.
    ///
    /// Pair `i` comes out at `2i` and `2i + 1` under either pairing. Attention cannot tell, since
    /// queries and keys are reordered alike.
    #[non_exhaustive]
    Rope { x: Value, angles: Value, head_size: usize, pairing: Pairing },
    /// Appends `k` and `v` to the numbered `cache`, and attends causally over it.
    #[non_exhaustive]
    Attention { q: Value, k: Value, v: Value, heads: Heads, cache: usize },
    /// `activation(gate) * up`.
    #[non_exhaustive]
    Gated { gate: Value, up: Value, activation: Activation },
    /// `a + b`.
    #[non_exhaustive]
    Add { a: Value, b: Value },
    /// The `count` largest columns of `x`, largest first, each as its value and then its index.
    ///
    /// Equal values keep their order, and NaN is largest of all.
    #[non_exhaustive]
    TopK { x: Value, count: usize },
    /// The `TopK` of the softmax of `x`. With `normalise`, the chosen values add up to one.
    #[non_exhaustive]
    Route { x: Value, count: usize, normalise: bool },
    /// `x` through each of the `experts` that `routes` names, weighted by its value there and summed.
    #[non_exhaustive]
    Mixture { x: Value, routes: Value, experts: Experts },
    /// `a * b`.
    #[non_exhaustive]
    Multiply { a: Value, b: Value },
    /// A causal convolution of each column of `x` on its own. The vector `taps` has as many numbers for each
    /// column, side by side, and the last of them is for the token itself.
    ///
    /// The numbered `state` has the rows of `x` that the next step needs, oldest first, as `f32`. A step at
    /// position zero takes them to be zeros.
    #[non_exhaustive]
    Convolve { x: Value, taps: Weight, state: usize },
    /// Like `Route`, but the values are the sigmoid of `x`, and are ranked with the vector `bias` added.
    #[non_exhaustive]
    RouteSigmoid { x: Value, bias: Weight, count: usize, normalise: bool },
    /// Routes within the `kept_groups` best of so many `groups` of consecutive experts. With a `bias` it is like
    /// `RouteSigmoid`, and a group counts by the sum of its best two. Without, it is like `Route`, and a group
    /// counts by its best.
    #[non_exhaustive]
    RouteGroups { x: Value, bias: Option<Weight>, count: usize, normalise: bool, groups: usize, kept_groups: usize },
    /// A `Mixture` whose `experts` have [`inner`](Experts::inner) or [`outer`](Experts::outer) adjustments.
    #[non_exhaustive]
    AdjustedMixture { x: Value, routes: Value, experts: Experts },
    /// `x` times the vector `gain`.
    #[non_exhaustive]
    Gain { x: Value, gain: Weight },
    /// `function` of each number of `x`.
    #[non_exhaustive]
    Map { x: Value, function: Function },
    /// Repeats `each` column of `x` so often, and then the whole row so many `times`.
    #[non_exhaustive]
    Broadcast { x: Value, each: usize, times: usize },
    /// Adds up the columns of `x` that the same `Broadcast` would make equal.
    #[non_exhaustive]
    Reduce { x: Value, each: usize, times: usize },
    /// For each of so many `heads`, its part of `a` and then its part of `b`.
    #[non_exhaustive]
    Join { a: Value, b: Value, heads: usize },
    /// A `MatMul` of each of the `heads` of `x` with its own matrix. `weight` stacks them.
    #[non_exhaustive]
    MatMulHeads { x: Value, weight: Weight, heads: usize },
    /// See [`Attend`].
    Attend(Attend),
    /// See [`SelectBlocks`].
    SelectBlocks(SelectBlocks),
    /// See [`Recurrence`].
    Recur(Recurrence),
    /// A row of `table` for each head of the `hash`, side by side. A row of `tokens` has a token and then those
    /// before it, each plus one, and zeros before the sequence.
    ///
    /// The table stays in its file, so a model leaves this operation to the CPU.
    #[non_exhaustive]
    EmbedNgrams { tokens: Value, table: Weight, hash: Arc<NgramHash> },
    /// `routes` with the same shares, and each expert's number replaced by its entry in the `F32` vector `table`.
    ///
    /// The table changes between steps: it says which experts are in a cache. A backend without this operation
    /// still gets the cache, at a round trip in each layer.
    #[non_exhaustive]
    Reroute { routes: Value, table: Weight },
}

impl Op {
    /// The values that it reads.
    pub fn inputs(&self) -> Vec<Value> {
        self.clone().inputs_mut().into_iter().map(|value| *value).collect()
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Input { .. } | Self::Embed { .. } | Self::Angles { .. } => vec![],
            Self::RmsNorm { x, .. }
            | Self::MatMul { x, .. }
            | Self::Bias { x, .. }
            | Self::Scale { x, .. }
            | Self::TopK { x, .. }
            | Self::Route { x, .. }
            | Self::Convolve { x, .. }
            | Self::RouteSigmoid { x, .. }
            | Self::RouteGroups { x, .. }
            | Self::Gain { x, .. }
            | Self::Map { x, .. }
            | Self::Broadcast { x, .. }
            | Self::Reduce { x, .. }
            | Self::MatMulHeads { x, .. }
            | Self::Reroute { routes: x, .. }
            | Self::EmbedNgrams { tokens: x, .. } => vec![x],
            Self::Rope { x: a, angles: b, .. }
            | Self::Gated { gate: a, up: b, .. }
            | Self::Add { a, b }
            | Self::Multiply { a, b }
            | Self::Join { a, b, .. }
            | Self::SelectBlocks(SelectBlocks { q: a, k: b, .. })
            | Self::Mixture { x: a, routes: b, .. }
            | Self::AdjustedMixture { x: a, routes: b, .. } => vec![a, b],
            Self::Attention { q, k, v, .. } => vec![q, k, v],
            Self::Attend(Attend { q, k, v, blocks, .. }) => [q].into_iter().chain(k).chain(v).chain(blocks).collect(),
            Self::Recur(Recurrence { q, k, v, gate, step, rule, .. }) => match rule {
                Rule::Delta { beta, .. } => vec![q, k, v, gate, step, beta],
                Rule::Mamba => vec![q, k, v, gate, step],
            },
        }
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<Weight> {
        match *self {
            Self::Embed { table: weight, .. }
            | Self::EmbedNgrams { table: weight, .. }
            | Self::Reroute { table: weight, .. }
            | Self::MatMul { weight, .. }
            | Self::MatMulHeads { weight, .. }
            | Self::Bias { bias: weight, .. }
            | Self::Gain { gain: weight, .. }
            | Self::Convolve { taps: weight, .. }
            | Self::RouteSigmoid { bias: weight, .. }
            | Self::Recur(Recurrence { parameters: weight, .. }) => vec![weight],
            Self::RmsNorm { norm, .. } => vec![norm.gain],
            Self::Angles { divisors: vector, .. } | Self::RouteGroups { bias: vector, .. } => Vec::from_iter(vector),
            Self::Attend(attend) => Vec::from_iter(attend.form.sinks),
            Self::Mixture { experts, .. } | Self::AdjustedMixture { experts, .. } => experts.stacks(),
            Self::Input { .. }
            | Self::Scale { .. }
            | Self::Rope { .. }
            | Self::Attention { .. }
            | Self::Gated { .. }
            | Self::Add { .. }
            | Self::Multiply { .. }
            | Self::TopK { .. }
            | Self::Route { .. }
            | Self::Map { .. }
            | Self::Broadcast { .. }
            | Self::Reduce { .. }
            | Self::Join { .. }
            | Self::SelectBlocks(_) => vec![],
        }
    }
}
