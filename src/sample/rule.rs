//! The caller's own say in which token is drawn.

use std::{
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

type Callback = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

/// Changes the logits before each draw, ahead of the grammar, the bias and the penalties.
#[derive(Clone)]
pub struct LogitsRule(Arc<Callback>);

opaque_debug!(LogitsRule);

// It keeps nothing of the library's that a panic could leave half done.
impl UnwindSafe for LogitsRule {}
impl RefUnwindSafe for LogitsRule {}

impl LogitsRule {
    /// `callback` gets the tokens of the reply so far, and all logits. Minus infinity forbids a token.
    pub fn new(callback: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(callback))
    }

    pub(super) fn apply(&self, reply: &[u32], logits: &mut [f32]) {
        self.0(reply, logits);
    }
}
