//! Generation, as an iterator of text.

use super::Session;
use crate::{GenerateOptions, Result, StopReason, sample::Reply};

/// Pieces of generated text, each valid UTF-8 and not empty. Made by [`Session::generate`].
#[derive(Debug)]
pub struct Generation<'a> {
    session: &'a mut Session,
    reply: Reply,
}

impl<'a> Generation<'a> {
    pub(super) fn start(session: &'a mut Session, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        let reply = Reply::new(prompt, options, session.vocabulary())?;
        session.model.tokenizer()?;
        session.become_prompt(prompt)?;
        Ok(Self { session, reply })
    }

    /// The tokens generated so far, without the one that ended the text.
    pub fn tokens(&self) -> &[u32] {
        &self.reply.tokens
    }

    /// `None` until it has ended.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.reply.stop_reason
    }

    /// The text that one more token completes, which may be none.
    fn advance(&mut self) -> Result<String> {
        if self.reply.is_at_limit() {
            return Ok(self.reply.stop(StopReason::TokenLimit));
        }
        self.session.canceller.check()?;
        if let Some(&last) = self.reply.tokens.last() {
            if self.session.tokens().len() == self.session.context() {
                return Ok(self.reply.stop(StopReason::ContextFull));
            }
            self.session.append(&[last], None)?;
        }
        let token = self.session.draw_for(&mut self.reply)?;
        Ok(self.reply.push(token, self.session.model.tokenizer()?))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.reply.stop_reason.is_none() {
            match self.advance() {
                Ok(text) if text.is_empty() => {}
                Ok(text) => return Some(Ok(text)),
                Err(error) => {
                    self.reply.stop(StopReason::Failed);
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
