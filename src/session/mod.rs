//! One sequence of tokens: its KV cache, its steps across the devices, and sampling.

mod cancel;
mod chain;
mod generate;
mod head;
mod lane;
mod mesh;
mod recommended;
mod rendezvous;
mod runner;
mod sampler;
mod stage;

pub use cancel::Canceller;
pub use generate::{ControlTokens, GenerateOptions, Generation, StopReason};
pub(crate) use runner::{Engine, Runner};
use runner::{Fed, Listener};
pub use sampler::{Sampler, Sampling};

use crate::{
    Error, Model, OnProgress, Result, backend::check_tokens, error::require, graph::MAX_TOP_K, offload::Traffic,
};

/// One sequence of tokens, with its KV cache. Made by [`Model::session`].
pub struct Session {
    runner: Runner,
    model: Model,
    tokens: Vec<u32>,
    /// How many of them the caches are known to hold.
    computed: usize,
    /// How many positions the caches may have stored, rewound ones included.
    written: usize,
    /// The last token's row in the last step, unless a rewind or an error has come since.
    last_row: Option<usize>,
    logits: Vec<f32>,
    canceller: Canceller,
    progress: Option<OnProgress>,
}

impl Session {
    pub(crate) fn new(model: Model, runner: Runner) -> Self {
        let (tokens, computed, written, last_row, logits) = Default::default();
        Self { runner, model, tokens, computed, written, last_row, logits, canceller: Canceller::new(), progress: None }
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
        self.canceller.reset();
        self.append(tokens, None)
    }

    /// Appends tokens, and passes the logits at each of them to `each`, in order.
    pub fn feed_with_logits(&mut self, tokens: &[u32], mut each: impl FnMut(&[f32])) -> Result<()> {
        self.canceller.reset();
        self.append(tokens, Some(&mut each))
    }

    /// The logits of the token that follows those so far.
    pub fn logits(&mut self) -> Result<&[f32]> {
        self.canceller.reset();
        self.run_head(None).map(|()| &self.logits[..])
    }

    /// Draws the token that follows those so far. It is not appended.
    pub fn sample(&mut self, sampler: &mut Sampler) -> Result<u32> {
        self.canceller.reset();
        self.draw(sampler)
    }

    fn draw(&mut self, sampler: &mut Sampler) -> Result<u32> {
        // A few candidates are selected on the device, so that the logits need not cross the bus.
        let Some(count) = sampler.candidates().filter(|&count| count <= MAX_TOP_K) else {
            self.run_head(None)?;
            return sampler.sample_after(&self.tokens, &self.logits);
        };
        self.run_head(Some(count))?;
        Ok(sampler.draw(self.logits.chunks(2).map(|pair| (pair[1] as u32, pair[0]))))
    }

    /// Forgets all but the first `len` tokens.
    ///
    /// Layers with a sliding window keep little more than that window. If they have lost what comes
    /// before `len`, the next step computes those tokens again.
    pub fn rewind(&mut self, len: usize) {
        if len < self.tokens.len() {
            self.tokens.truncate(len);
            self.computed = self.computed.min(len);
            self.last_row = None;
        }
    }

    /// Forgets all tokens.
    pub fn clear(&mut self) {
        self.rewind(0);
    }

    /// Continues `prompt`, which is the whole text so far. As much of it as the session already
    /// holds is not computed again.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'_>> {
        Generation::start(self, prompt, options)
    }

    /// What another thread can stop this session's work with.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Sets who hears, step by step, how many tokens of a prompt have been computed. A single token is not reported.
    pub fn set_progress(&mut self, progress: Option<OnProgress>) {
        self.progress = progress;
    }

    /// What it has moved to its devices so far, of weights that are in host memory.
    pub(crate) fn traffic(&self) -> Traffic {
        self.runner.traffic()
    }

    fn append(&mut self, tokens: &[u32], listener: Option<Listener<'_>>) -> Result<()> {
        let (needed, context) = (self.tokens.len() + tokens.len(), self.context());
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        check_tokens(tokens, self.runner.vocabulary)?;
        let held = self.tokens.len();
        self.tokens.extend(tokens);
        let outcome = self.compute(held, None).and_then(|()| self.compute(needed, listener));
        self.tokens.truncate(held.max(self.computed));
        outcome
    }

    /// Brings the caches up to the first `end` tokens, and makes them fit to go on from.
    fn compute(&mut self, end: usize, listener: Option<Listener<'_>>) -> Result<()> {
        if !self.runner.can_resume(self.computed, self.written) {
            (self.computed, self.written) = (0, 0);
        }
        if self.computed == end {
            return Ok(());
        }
        let total = end - self.computed;
        let mut fed = Fed { tokens: 0, last_row: 0, progress: self.progress.clone().filter(|_| total > 1) };
        fed.report(total)?;
        let outcome =
            self.runner.feed(self.computed, &self.tokens[self.computed..end], &self.canceller, listener, &mut fed);
        (self.computed, self.written) = (self.computed + fed.tokens, self.written.max(end));
        self.last_row = outcome.is_ok().then_some(fed.last_row);
        outcome
    }

    fn run_head(&mut self, top_k: Option<usize>) -> Result<()> {
        require!(!self.tokens.is_empty(), "there are no logits before the first token; give a prompt");
        if self.last_row.is_none() {
            self.computed = self.computed.min(self.tokens.len() - 1);
            self.compute(self.tokens.len(), None)?;
        }
        let row = self.last_row.unwrap_or(0);
        self.runner.head(row..row + 1, top_k, &mut self.logits)
    }
}

fn check_finite(logits: &[f32]) -> Result<()> {
    // No early exit, so that the loop is vectorised.
    let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
    if finite { Ok(()) } else { Err(Error::NonFiniteLogits {}) }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session({} of {} tokens)", self.tokens.len(), self.context())
    }
}
