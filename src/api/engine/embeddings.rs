//! Pools a pass's hidden states into the embeddings that were asked for.

use super::{Engine, Running};
use crate::{
    Event, Result, StopReason,
    engine::Entry,
    sample::{Pool, Pooling},
};

impl Engine {
    pub(super) fn pools_every_row(&self, entry: &Entry) -> bool {
        let is_embedding = self.requests.get(&entry.request).is_some_and(|running| running.pool.is_some());
        is_embedding && self.model.embedder().pooling == Pooling::Mean
    }

    /// Adds a span's hidden states to its embedding, and ends the request after its last span.
    pub(super) fn pool_rows(&mut self, last_row: usize, entry: &Entry) -> Result<()> {
        let count = if self.pools_every_row(entry) { entry.positions.len() } else { 1 };
        let Some(Running { pool: Some(pool), .. }) = self.requests.get_mut(&entry.request) else { return Ok(()) };
        // It may have been set back, and be starting again.
        if entry.positions.start == 0 {
            *pool = Pool::default();
        }
        let end = last_row + 1;
        let together = self.executor.layout.sizes.logit_rows;
        for first in (end - count..end).step_by(together) {
            let rows = first..end.min(first + together);
            let states = self.executor.hidden_states(rows.clone())?;
            states.chunks(states.len() / rows.len()).for_each(|state| pool.add(state));
        }
        match entry.draws.then(|| pool.normalised()) {
            Some(Ok(vector)) => {
                self.events.push(Event::Embedding { request: entry.request, vector });
                self.end(entry.request, StopReason::EndOfText, None);
            }
            Some(Err(error)) => self.end(entry.request, StopReason::Failed, Some(error)),
            None => {}
        }
        Ok(())
    }
}
