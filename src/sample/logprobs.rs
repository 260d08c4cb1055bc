//! How likely the model found a token.

use super::likeliest::{find_likeliest, likeliest_first};

/// Natural logarithms of the model's own probabilities, before any penalty, filter or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// Of the token that was drawn.
    pub chosen: f32,
    /// The likeliest tokens with theirs, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The logits are finite.
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let peak = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
        let logprob = |logit: f32| logit - peak - total.ln() as f32;
        let mut likeliest = Vec::new();
        find_likeliest(logits, count, &mut likeliest);
        likeliest.sort_unstable_by(likeliest_first);
        let top = likeliest.iter().map(|&(token, logit)| (token, logprob(logit))).collect();
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}
