//! Tells a caller how far some work is.

use std::{fmt, ops::ControlFlow, sync::Arc};

use crate::Result;

/// How far a load, a download or a prompt is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes so far, or tokens of a prompt, or samples.
    pub done: usize,
    /// The same in all.
    pub total: usize,
}

/// Hears of [`Progress`], from any thread but never from two at once.
#[derive(Clone)]
pub struct OnProgress(Arc<dyn Fn(Progress) -> ControlFlow<()> + Send + Sync>);

impl OnProgress {
    /// Returning `Break` ends the work with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn new(callback: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self(Arc::new(callback))
    }

    pub(crate) fn report(&self, done: usize, total: usize) -> Result<()> {
        match self.0(Progress { done, total }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(crate::Error::Cancelled),
        }
    }
}

impl fmt::Debug for OnProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnProgress")
    }
}
