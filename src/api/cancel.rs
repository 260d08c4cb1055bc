//! Stops a session's work from another thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::{Error, Result};

/// Stops a session's work from any thread. Made by [`Session::canceller`](super::Session::canceller).
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Ends the feed or the generation that is under way with [`Error::Cancelled`], after its current
    /// step. Later ones are not affected.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(super) fn reset(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.0.swap(false, Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
