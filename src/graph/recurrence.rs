//! Linear recurrences: the gated delta rule, and the scan of Mamba 2.

use std::ops::Range;

use super::{Activation, Value, Weight};

/// Heads that each keep a matrix `S` in place of a cache.
///
/// `q`, `k` and `v` first go through a causal convolution and SiLU. With `dt = softplus(step + step_bias)`, a
/// token multiplies `S` by `exp(rate * dt)`, and then adds to it as the [`Rule`] says.
///
/// A head's state is `S`, a row for each dimension of `v`, and then the earlier inputs of its convolution, oldest
/// first. A step at position zero takes all that to be zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recurrence {
    /// For each key head. Mamba calls it `C`.
    pub q: Value,
    /// For each key head. Mamba calls it `B`.
    pub k: Value,
    /// For each head. Mamba calls it `x`.
    pub v: Value,
    /// As wide as `v`. Its activation multiplies the result.
    pub gate: Value,
    /// A number for each head.
    pub step: Value,
    /// What a token adds.
    pub rule: Rule,
    /// What the gate goes through.
    pub activation: Activation,
    /// The sizes.
    pub shape: RecurrentHeads,
    /// An `F32` vector that has for each head: each tap of its convolution over `q`, `k` and `v`, of which the last
    /// is for the token itself; that convolution's biases; a gain for each dimension of `v`; and `step_bias`,
    /// `rate`, `skip` and a zero.
    pub parameters: Weight,
    /// The number of the state.
    pub state: usize,
}

/// What a token does to the state of a [`Recurrence`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Rule {
    /// With `q` and `k` of unit length, `S += sigmoid(beta) * (v - S k) kᵀ`. The result is `S q` over the root of
    /// the key size, through an RMS norm with the gains and `epsilon`.
    #[non_exhaustive]
    Delta { beta: Value, epsilon: f32 },
    /// `S += dt * v kᵀ`, and the result is `S q + skip * v`.
    Mamba,
}

/// The shape of a [`Recurrence`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecurrentHeads {
    /// Heads of `v`.
    pub heads: usize,
    /// Heads of `q` and `k`.
    pub key_heads: usize,
    /// Dimensions of a head of `q` or `k`.
    pub key_size: usize,
    /// Dimensions of a head of `v`.
    pub value_size: usize,
    /// Taps of the convolution.
    pub taps: usize,
    /// Whether head `h` uses key head `h % key_heads`. If not, each key head serves a run of heads.
    pub interleaved: bool,
}

impl Rule {
    pub(crate) fn beta(&self) -> Option<Value> {
        match *self {
            Self::Delta { beta, .. } => Some(beta),
            Self::Mamba => None,
        }
    }
}

/// Every head convolves its own copy of `q` and `k`. That repeats little, and lets one workgroup or thread
/// take a head from its inputs to its result with nothing to wait for.
impl RecurrentHeads {
    pub(crate) fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    pub(crate) fn key_head(&self, head: usize) -> usize {
        if self.interleaved { head % self.key_heads } else { head / self.group() }
    }

    /// Columns of a head's convolution.
    pub(crate) fn channels(&self) -> usize {
        2 * self.key_size + self.value_size
    }

    /// Where a head's channels are in a row that has all of `q`, then `k`, then `v`.
    pub(crate) fn channels_of(&self, head: usize) -> [Range<usize>; 3] {
        let keys = self.key_heads * self.key_size;
        let q = self.key_head(head) * self.key_size;
        let v = 2 * keys + head * self.value_size;
        [q..q + self.key_size, keys + q..keys + q + self.key_size, v..v + self.value_size]
    }

    pub(crate) fn parameters_a_head(&self) -> usize {
        (self.taps + 1) * self.channels() + self.value_size + 4
    }

    pub(crate) fn floats_a_head(&self) -> usize {
        self.value_size * self.key_size + (self.taps - 1) * self.channels()
    }
}
