//! The operations, and the plain data that describes them.

use std::sync::Arc;

use super::Value;
use crate::DType;

/// The most that [`Op::TopK`] and [`Op::Route`] select.
pub(crate) const MAX_TOP_K: usize = 64;
/// The most taps of a convolution, for each column.
pub(crate) const MAX_TAPS: usize = 8;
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

/// Gated feed-forward networks of one shape. Each weight stacks their matrices, one after another.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// From the input to the gates.
    pub gate: Weight,
    /// From the input to what is gated.
    pub up: Weight,
    /// From there to the output.
    pub down: Weight,
    /// How many are stacked here.
    pub count: usize,
    /// The number of the first. A route to an expert that is not here adds nothing.
    pub first: usize,
    /// How many the tokens are spread over, here and elsewhere.
    pub total: usize,
    /// What the gates go through.
    pub activation: Activation,
}

impl Experts {
    /// All `count` experts of a layer, with SiLU.
    pub fn new(gate: Weight, up: Weight, down: Weight, count: usize) -> Self {
        Self { gate, up, down, count, first: 0, total: count, activation: Activation::Silu }
    }

    pub(crate) fn stacks(&self) -> [Weight; 3] {
        [self.gate, self.up, self.down]
    }

    /// Bytes of one expert.
    pub(crate) fn bytes_each(&self) -> usize {
        self.stacks().iter().map(Weight::bytes).sum::<usize>() / self.count
    }

    /// Stacks of the same shape for `count` experts, numbered from `first`.
    pub(crate) fn resized(&self, first: usize, count: usize) -> Self {
        let [gate, up, down] = self.stacks().map(|stack| Weight { rows: stack.rows / self.count * count, ..stack });
        Self { gate, up, down, first, count, ..*self }
    }
}

/// One operation. [`Builder`](super::Builder) has a method of the same name for each.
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
            | Self::RouteSigmoid { x, .. } => vec![x],
            Self::Rope { x: a, angles: b, .. }
            | Self::Gated { gate: a, up: b, .. }
            | Self::Add { a, b }
            | Self::Multiply { a, b }
            | Self::Mixture { x: a, routes: b, .. } => vec![a, b],
            Self::Attention { q, k, v, .. } => vec![q, k, v],
        }
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<Weight> {
        match *self {
            Self::Embed { table: weight, .. } | Self::MatMul { weight, .. } | Self::Bias { bias: weight, .. } => {
                vec![weight]
            }
            Self::Convolve { taps: vector, .. } | Self::RouteSigmoid { bias: vector, .. } => vec![vector],
            Self::RmsNorm { norm, .. } => vec![norm.gain],
            Self::Angles { divisors, .. } => Vec::from_iter(divisors),
            Self::Mixture { experts, .. } => experts.stacks().into(),
            Self::Input { .. }
            | Self::Scale { .. }
            | Self::Rope { .. }
            | Self::Attention { .. }
            | Self::Gated { .. }
            | Self::Add { .. }
            | Self::Multiply { .. }
            | Self::TopK { .. }
            | Self::Route { .. } => vec![],
        }
    }
}
