//! One request on an engine, as the pieces of its text.

use std::collections::VecDeque;

use vkinfer::{DraftStats, Engine, Error, Event, Request, RequestId, Result, StopReason};

use crate::{drafts, terminal};

/// Dropping it ends the request.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    id: RequestId,
    /// Those that have not been taken yet. None is empty.
    pieces: VecDeque<String>,
    /// Without the one that ended the text.
    pub tokens: Vec<u32>,
    pub reused_tokens: usize,
    /// These two are known once it has ended.
    pub stop_reason: Option<StopReason>,
    pub drafts: DraftStats,
}

impl<'a> Generation<'a> {
    /// Computes the prompt, with a bar if it is long, for as long as it may `go_on`.
    pub fn start(engine: &'a mut Engine, request: Request, go_on: impl Fn() -> bool) -> Result<Self> {
        let total = request.prompt.len();
        let id = engine.add(request)?;
        let mut it = Self {
            engine,
            id,
            pieces: VecDeque::new(),
            tokens: Vec::new(),
            reused_tokens: 0,
            stop_reason: None,
            drafts: DraftStats::default(),
        };
        let bar = terminal::prompt_bar(total);
        while it.tokens.is_empty() && it.stop_reason.is_none() {
            if !go_on() {
                return Err(Error::Cancelled);
            }
            it.step(|done| bar.set_position(done as u64))?;
        }
        Ok(it)
    }

    fn step(&mut self, on_progress: impl Fn(usize)) -> Result<()> {
        // The end of an earlier request, which was dropped, may come first.
        for event in self.engine.step()?.into_iter().filter(|event| event.request() == self.id) {
            match event {
                Event::Prompt { progress, reused_tokens, .. } => {
                    self.reused_tokens = reused_tokens;
                    on_progress(progress.done);
                }
                Event::Token { token, text, .. } => {
                    self.tokens.push(token);
                    self.pieces.push_back(text);
                }
                Event::Finished { reason, text, drafts, error, .. } => {
                    self.tokens.truncate(self.tokens.len() - usize::from(reason == StopReason::EndOfText));
                    self.pieces.push_back(text);
                    self.stop_reason = Some(reason);
                    self.drafts = drafts;
                    error.map_or(Ok(()), Err)?;
                }
                _ => {}
            }
        }
        self.pieces.retain(|piece| !piece.is_empty());
        Ok(())
    }

    /// Under `-v`, says what drafts did for it.
    pub fn log_drafts(&self) {
        if self.stop_reason.is_some() {
            tracing::info!("{}", drafts::describe(&self.drafts));
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.pieces.is_empty() && self.stop_reason.is_none() {
            if let Err(error) = self.step(|_| {}) {
                self.stop_reason = Some(StopReason::Failed);
                return Some(Err(error));
            }
        }
        self.pieces.pop_front().map(Ok)
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.engine.cancel(self.id);
    }
}
