//! One sequence of tokens: its KV cache, its steps across the devices, and sampling.

mod generate;
mod runner;
mod sampler;
mod stage;

pub use generate::{GenerateOptions, Generation, StopReason};
pub(crate) use runner::{Engine, Runner};
pub use sampler::{Sampler, Sampling};

use crate::{Error, Model, Result, backend::check_tokens, error::require, graph::MAX_TOP_K};

/// One sequence of tokens, with its KV cache. Made by [`Model::session`].
pub struct Session {
    runner: Runner,
    model: Model,
    tokens: Vec<u32>,
    /// The last token's row in the last batch, unless a rewind or an error has come since.
    last_row: Option<usize>,
    logits: Vec<f32>,
}

impl Session {
    pub(crate) fn new(model: Model, runner: Runner) -> Self {
        Self { runner, model, tokens: Vec::new(), last_row: None, logits: Vec::new() }
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn context(&self) -> usize {
        self.runner.sizes.context
    }

    /// Appends tokens. After an error, the session holds those of them that were finished.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.admit(tokens)?;
        tokens.chunks(self.runner.sizes.batch).try_for_each(|batch| self.step(batch))
    }

    /// Appends tokens, and passes the logits at each of them to `each`, in order.
    pub fn feed_with_logits(&mut self, tokens: &[u32], mut each: impl FnMut(&[f32])) -> Result<()> {
        self.admit(tokens)?;
        let sizes = self.runner.sizes;
        for batch in tokens.chunks(sizes.batch) {
            self.step(batch)?;
            for first in (0..batch.len()).step_by(sizes.logit_rows) {
                self.run_head(first..batch.len().min(first + sizes.logit_rows), None)?;
                self.logits.chunks(self.runner.vocabulary).for_each(&mut each);
            }
        }
        Ok(())
    }

    /// The logits of the token that follows those so far.
    pub fn logits(&mut self) -> Result<&[f32]> {
        let row = self.last_row()?;
        self.run_head(row..row + 1, None)?;
        Ok(&self.logits)
    }

    /// Draws the token that follows those so far. It is not appended.
    pub fn sample(&mut self, sampler: &mut Sampler) -> Result<u32> {
        // A few candidates are selected on the device, so that the logits need not cross the bus.
        let Some(count) = sampler.candidates().filter(|&count| count <= MAX_TOP_K) else {
            return sampler.sample(self.logits()?);
        };
        let row = self.last_row()?;
        self.run_head(row..row + 1, Some(count.min(self.runner.vocabulary)))?;
        Ok(sampler.draw(self.logits.chunks(2).map(|pair| (pair[1] as u32, pair[0]))))
    }

    /// Forgets all but the first `len` tokens.
    pub fn rewind(&mut self, len: usize) {
        if len < self.tokens.len() {
            self.tokens.truncate(len);
            self.last_row = None;
        }
    }

    /// Continues `prompt`, which is the whole text so far. As much of it as the session already
    /// holds is not computed again.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'_>> {
        Generation::start(self, prompt, options)
    }

    fn admit(&self, tokens: &[u32]) -> Result<()> {
        let (needed, context) = (self.tokens.len() + tokens.len(), self.context());
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        check_tokens(tokens, self.runner.vocabulary)
    }

    fn step(&mut self, batch: &[u32]) -> Result<()> {
        self.last_row = None;
        self.runner.step(self.tokens.len(), batch)?;
        self.tokens.extend(batch);
        self.last_row = Some(batch.len() - 1);
        Ok(())
    }

    fn last_row(&mut self) -> Result<usize> {
        if let Some(row) = self.last_row {
            return Ok(row);
        }
        require!(!self.tokens.is_empty(), "there are no logits before the first token; give a prompt");
        let position = self.tokens.len() - 1;
        self.runner.step(position, &self.tokens[position..])?;
        Ok(*self.last_row.insert(0))
    }

    fn run_head(&mut self, rows: std::ops::Range<usize>, top_k: Option<usize>) -> Result<()> {
        let bytes = self.runner.head(rows, top_k)?;
        self.logits.clear();
        self.logits.extend(bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)));
        check_finite(&self.logits)
    }
}

fn check_finite(logits: &[f32]) -> Result<()> {
    // No early exit, so that the loop is vectorised.
    let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFiniteLogits) }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session({} of {} tokens)", self.tokens.len(), self.context())
    }
}
