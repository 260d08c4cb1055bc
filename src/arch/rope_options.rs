//! What a caller may change of a model's rotary position embeddings.

use crate::{Result, error::require};

/// Settings that replace a model's own for its rotary position embeddings, usually to stretch its context.
/// In a model with sliding windows, they apply to the layers that have none.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RopeOptions {
    /// How positions are stretched. By default as the model does, or else linearly.
    pub scaling: Option<RopeScaling>,
    /// How many times the context is stretched.
    pub factor: Option<f64>,
    /// The base of the frequencies, which `transformers` calls theta.
    pub base: Option<f64>,
    /// The context before it was stretched.
    pub original_context: Option<usize>,
    /// In YaRN, pairs that turn more often than this in the original context are kept.
    pub beta_fast: Option<f64>,
    /// In YaRN, pairs that turn less often than this are fully stretched.
    pub beta_slow: Option<f64>,
    /// Multiplies queries and keys, beyond what the scaling does.
    pub attention_factor: Option<f64>,
}

/// How positions are stretched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// All frequencies alike.
    Linear,
    /// The slow frequencies alone.
    Yarn,
}

impl RopeOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let numbers = [
            ("scaling factor", self.factor, 0.0),
            ("frequency base", self.base, 1.0),
            ("original context", self.original_context.map(|it| it as f64), 0.0),
            ("fast beta", self.beta_fast, 0.0),
            ("slow beta", self.beta_slow, 0.0),
            ("attention factor", self.attention_factor, 0.0),
        ];
        for (name, number, bound) in numbers {
            if let Some(number) = number {
                require!(number.is_finite() && number > bound, "RoPE's {name} must be above {bound}, not {number}");
            }
        }
        Ok(())
    }
}
