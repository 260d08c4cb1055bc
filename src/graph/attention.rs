//! Attention in all its forms, and the choice of blocks that makes it sparse.

use super::{Heads, Op, State, Value, Weight};

/// Causal attention with more to it than [`Op::Attention`] has.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attend {
    /// The queries.
    pub q: Value,
    /// Keys to append. Without them it reads a cache that an earlier node has filled.
    pub k: Option<Value>,
    /// Values to append, unless they lie inside the keys.
    pub v: Option<Value>,
    /// From [`Op::SelectBlocks`]: each query sees only these blocks, and the unfinished one that it is in.
    pub blocks: Option<Value>,
    /// The shape.
    pub heads: Heads,
    /// All the rest.
    pub form: AttentionForm,
    /// The number of the cache.
    pub cache: usize,
}

/// What sets an [`Attend`] apart from plain attention. By default nothing does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AttentionForm {
    /// The values are so many leading dimensions of the keys, and the cache's buffer for values is not used.
    pub latent: Option<usize>,
    /// An `F32` vector with a score for each query head, which takes part in the softmax and has no value.
    pub sinks: Option<Weight>,
    /// Scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// With `(beta, period)`, scores are multiplied by `1 + beta * ln(1 + floor(position / period))`.
    pub temperature: Option<(f32, usize)>,
    /// Positions in each of [`Attend::blocks`].
    pub block_rows: usize,
}

/// Chooses the blocks of positions that each query attends to.
///
/// A finished block stands by the key of its last position, and its score is the sum of that key's positive
/// products with the query heads. The result has the numbers of the `count` best blocks, in rising order, and
/// then zeros. Of equal scores the first wins.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SelectBlocks {
    /// The queries.
    pub q: Value,
    /// Keys to append, of one head. The cache's buffer for values is not used.
    pub k: Value,
    /// The shape.
    pub heads: Heads,
    /// Positions in a block.
    pub block_rows: usize,
    /// How many blocks to choose.
    pub count: usize,
    /// The number of the cache.
    pub cache: usize,
}

impl Attend {
    /// Dimensions of a value, and of each head of the result.
    pub(crate) fn value_size(&self) -> usize {
        self.form.value_size(self.heads)
    }

    pub(super) fn state(&self) -> State {
        let width = self.heads.cache_width();
        match (self.form.latent, self.heads.window) {
            (Some(_), _) => State::Keys { width },
            (None, Some(window)) => State::Ring { width, window },
            (None, None) => State::Paged { width },
        }
    }
}

impl AttentionForm {
    pub(crate) fn value_size(&self, heads: Heads) -> usize {
        self.latent.unwrap_or(heads.size)
    }
}

impl Op {
    /// Either kind of attention, in the terms of the more general.
    pub(crate) fn as_attention(&self) -> Option<Attend> {
        if let Self::Attention { q, k, v, heads, cache } = *self {
            let form = AttentionForm::default();
            return Some(Attend { q, k: Some(k), v: Some(v), blocks: None, heads, form, cache });
        }
        if let Self::Attend(attend) = *self { Some(attend) } else { None }
    }

    /// The number and the shape of the cache that it uses.
    pub(crate) fn cache(&self) -> Option<(usize, Heads)> {
        if let Self::SelectBlocks(select) = self {
            return Some((select.cache, select.heads));
        }
        self.as_attention().map(|attend| (attend.cache, attend.heads))
    }
}
