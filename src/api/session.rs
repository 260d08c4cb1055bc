//! One sequence of tokens, on an executor of its own.

use std::{collections::VecDeque, ops::Range};

use super::{Canceller, Generation, Model};
use crate::{
    Error, GenerateOptions, OnProgress, Result, Sampler,
    backend::{Batch, Span, check_tokens},
    error::require,
    exec::{Executor, Pass, Traffic, Wanted},
    sample::{Reply, check_finite},
};

/// Hears the logits at each position.
type Listener<'a> = &'a mut dyn FnMut(&[f32]);

/// One sequence of tokens, with its KV cache. Made by [`Model::session`].
pub struct Session {
    executor: Executor,
    pub(super) model: Model,
    tokens: Vec<u32>,
    /// How many of them the caches are known to hold.
    computed: usize,
    /// How many positions the caches may have stored, rewound ones included.
    written: usize,
    /// The last token's row in the last step, unless a rewind or an error has come since.
    last_row: Option<usize>,
    logits: Vec<f32>,
    pub(super) canceller: Canceller,
    progress: Option<OnProgress>,
}

impl Session {
    pub(crate) fn new(model: Model, executor: Executor) -> Self {
        Self {
            executor,
            model,
            tokens: Vec::new(),
            computed: 0,
            written: 0,
            last_row: None,
            logits: Vec::new(),
            canceller: Canceller::new(),
            progress: None,
        }
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn context(&self) -> usize {
        self.executor.layout.sizes.context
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
        self.run_head(None)?;
        check_finite(&self.logits).map(|()| &self.logits[..])
    }

    /// Draws the token that follows those so far. It is not appended.
    pub fn sample(&mut self, sampler: &mut Sampler) -> Result<u32> {
        self.canceller.reset();
        self.draw(sampler)
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.executor.vocabulary
    }

    pub(super) fn draw_for(&mut self, reply: &mut Reply) -> Result<u32> {
        if reply.candidates().is_some() {
            return self.draw(&mut reply.sampler);
        }
        self.run_head(None)?;
        reply.draw(&self.tokens, &self.logits)
    }

    fn draw(&mut self, sampler: &mut Sampler) -> Result<u32> {
        // A few candidates are selected on the device, so that the logits need not cross the bus.
        let Some(count) = sampler.candidates() else {
            self.run_head(None)?;
            return sampler.sample_after(&self.tokens, &self.logits);
        };
        self.run_head(Some(count))?;
        sampler.draw(&self.logits)
    }

    /// Forgets all but the first `len` tokens.
    ///
    /// Layers with a sliding window keep little more than that window, and recurrent ones only their last
    /// state. If they have lost what comes before `len`, the next step computes those tokens again.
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

    /// A handle with which another thread cancels the work in progress.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Sets who hears, step by step, how many tokens of a prompt have been computed. A single token is not reported.
    pub fn set_progress(&mut self, progress: Option<OnProgress>) {
        self.progress = progress;
    }

    /// What it has moved to its devices so far, of weights that are in host memory.
    pub(crate) fn traffic(&self) -> Traffic {
        self.executor.traffic()
    }

    /// Makes its tokens `prompt`, and computes those that it did not have.
    pub(super) fn become_prompt(&mut self, prompt: &[u32]) -> Result<()> {
        self.canceller.reset();
        let known = self.tokens.iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count();
        self.rewind(known);
        self.append(&prompt[known..], None)?;
        self.executor.wait()
    }

    pub(super) fn append(&mut self, tokens: &[u32], listener: Option<Listener<'_>>) -> Result<()> {
        let needed = self.tokens.len() + tokens.len();
        let context = self.context();
        if needed > context {
            return Err(Error::ContextFull { needed, context });
        }
        check_tokens(tokens, self.executor.vocabulary)?;
        let held = self.tokens.len();
        self.tokens.extend(tokens);
        let outcome = self.compute(held, None).and_then(|()| self.compute(needed, listener));
        self.tokens.truncate(held.max(self.computed));
        outcome
    }

    /// Brings the caches up to the first `end` tokens, and makes them fit to go on from.
    fn compute(&mut self, end: usize, listener: Option<Listener<'_>>) -> Result<()> {
        if !self.executor.can_resume(self.computed, self.written) {
            self.computed = 0;
            self.written = 0;
        }
        if self.computed == end {
            return Ok(());
        }
        self.last_row = None;
        let last_row = self.run_passes(end, listener).inspect_err(|_| self.executor.abandon())?;
        self.last_row = Some(last_row);
        Ok(())
    }

    /// Returns the row that has the last token's result. The last device may still be at work.
    fn run_passes(&mut self, end: usize, mut listener: Option<Listener<'_>>) -> Result<usize> {
        let start = self.computed;
        let total = end - start;
        let size = self.executor.step_size(total);
        let progress = self.progress.clone().filter(|_| total > 1);
        let report = |done: usize| progress.as_ref().map_or(Ok(()), |progress| progress.report(done, total));
        report(0)?;

        let mut unsent = (start..end).step_by(size).map(|first| first..end.min(first + size));
        let mut in_flight = VecDeque::new();
        let mut go_on = Ok(());
        let mut last_row = 0;
        loop {
            // After a cancel the passes in flight are finished, so that a recurrent state is of a known position.
            while go_on.is_ok()
                && in_flight.len() < self.executor.depth()
                && let Some(positions) = unsent.next()
            {
                go_on = self.canceller.check();
                if go_on.is_ok() {
                    let wanted = match listener {
                        Some(_) => Wanted::AllRows,
                        None if positions.end == end => Wanted::LastRow,
                        None => Wanted::NoRow,
                    };
                    in_flight.push_back(positions.len());
                    self.written = self.written.max(positions.end);
                    self.executor.submit(self.pass(positions, wanted))?;
                }
            }
            let Some(rows) = in_flight.pop_front() else { return go_on.map(|()| last_row) };
            last_row = self.executor.finish()?;
            if total > size {
                self.executor.wait()?;
            }
            self.computed += rows;
            if let Some(listener) = &mut listener {
                self.tell_logits(rows, listener)?;
            }
            report(self.computed - start)?;
        }
    }

    fn pass(&self, positions: Range<usize>, wanted: Wanted) -> Pass {
        let pages = (0..positions.end.div_ceil(self.executor.layout.page_rows()) as u32).collect();
        let span = Span { position: positions.start, rows: positions.len(), pages, slot: 0 };
        Pass::new(Vec::new(), Batch { tokens: self.tokens[positions].to_vec(), spans: vec![span] }, wanted)
    }

    fn tell_logits(&mut self, rows: usize, listener: Listener<'_>) -> Result<()> {
        let together = self.executor.layout.sizes.logit_rows;
        for first in (0..rows).step_by(together) {
            self.executor.logits(first..rows.min(first + together), None, &mut self.logits)?;
            check_finite(&self.logits)?;
            self.logits.chunks(self.executor.vocabulary).for_each(&mut *listener);
        }
        Ok(())
    }

    fn run_head(&mut self, top_k: Option<usize>) -> Result<()> {
        require!(!self.tokens.is_empty(), "there are no logits before the first token; give a prompt");
        if self.last_row.is_none() {
            self.computed = self.computed.min(self.tokens.len() - 1);
            self.compute(self.tokens.len(), None)?;
        }
        let row = self.last_row.unwrap_or(0);
        self.executor.logits(row..row + 1, top_k, &mut self.logits)
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session({} of {} tokens)", self.tokens.len(), self.context())
    }
}
