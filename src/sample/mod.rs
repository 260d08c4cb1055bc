//! From logits to a reply: drawing tokens, and making text of them until something ends it.

mod likeliest;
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
