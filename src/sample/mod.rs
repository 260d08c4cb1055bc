//! From logits to a reply: drawing tokens, and making text of them until something ends it.

mod logprobs;
mod recommended;
mod reply;
mod sampler;

pub use logprobs::Logprobs;
pub(crate) use reply::Reply;
pub use reply::{ControlTokens, GenerateOptions, StopReason};
pub use sampler::{Sampler, Sampling};

use crate::{Error, Result};

pub(crate) fn check_finite(logits: &[f32]) -> Result<()> {
    // No early exit, so that the loop is vectorised.
    let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFiniteLogits {}) }
}
