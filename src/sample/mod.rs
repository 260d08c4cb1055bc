//! From logits to a reply: drawing tokens, and making text of them until something ends it.

mod logprobs;
mod pooling;
mod recommended;
mod reply;
mod rule;
mod sampler;

pub use logprobs::Logprobs;
pub(crate) use pooling::{Embedder, Pool, Pooling};
pub(crate) use reply::Reply;
pub use reply::{GenerateOptions, StopReason};
pub use rule::LogitsRule;
pub use sampler::{Sampler, Sampling};

use crate::{Error, Result};

pub(crate) fn check_finite(logits: &[f32]) -> Result<()> {
    // No early exit, so that the loop is vectorised.
    let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFiniteLogits {}) }
}

/// Keeps the `count` likeliest of some tokens with their logits, in any order.
fn keep_likeliest(tokens: &mut Vec<(u32, f32)>, count: usize) {
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, likeliest_first);
        tokens.truncate(count);
    }
}

/// Of equals, the lower token comes first.
fn likeliest_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}
