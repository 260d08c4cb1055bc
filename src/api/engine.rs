//! Many sequences at once: takes the scheduler's passes through an executor, and draws their tokens.

use std::collections::{BTreeMap, VecDeque};

use super::Model;
use crate::{
    EngineStats, Error, Event, Logprobs, Progress, Request, RequestId, Result, StopReason,
    cache::Capacity,
    engine::{Entry, Scheduled, Scheduler},
    exec::{Executor, Pass, Traffic, Wanted},
    plan::PAGE_ROWS,
    sample::{Pool, Pooling, Reply},
    units::MIB,
};

/// How an [`Engine`] uses the host. [`LoadOptions`](crate::LoadOptions) decides what it has on the devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most host memory for evicted pages and for snapshots. It is taken as it is needed. By default 2 GiB.
    ///
    /// A model with sliding windows or recurrent layers reuses no prefix unless a snapshot fits.
    pub host_cache_bytes: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { host_cache_bytes: 2048 * MIB }
    }
}

/// Runs many requests at once, with continuous batching and a paged cache. Made by [`Model::engine`].
///
/// ```no_run
/// use vkinfer::{EngineOptions, Event, GenerateOptions, LoadOptions, Message, Model, Request};
///
/// let mut options = LoadOptions::default();
/// options.parallel = 4;
/// let model = Model::load("model.gguf", &options)?;
/// let mut engine = model.engine(&EngineOptions::default())?;
/// for question in ["Why is the sky blue?", "Why is grass green?"] {
///     let prompt = model.tokenizer()?.encode_chat(&[Message::user(question)])?;
///     engine.add(Request::new(prompt, GenerateOptions::default()))?;
/// }
/// while !engine.is_idle() {
///     for event in engine.step()? {
///         if let Event::Token { request, text, .. } = event {
///             println!("{request:?}: {text}");
///         }
///     }
/// }
/// # Ok::<(), vkinfer::Error>(())
/// ```
///
/// A request gets the result that it would get alone, within rounding: which kernels compute it depends on the
/// size of its batches.
pub struct Engine {
    executor: Executor,
    model: Model,
    scheduler: Scheduler,
    requests: BTreeMap<RequestId, Running>,
    /// The spans of each pass, the oldest first.
    in_flight: VecDeque<Vec<Entry>>,
    /// Those that the next step returns.
    events: Vec<Event>,
    next_id: u64,
}

struct Running {
    prompt_tokens: usize,
    /// As far as its progress has been reported. It may compute its prompt again, after it was set back.
    reported: usize,
    reply: Reply,
    logprobs: Option<usize>,
    tokens_only: bool,
    /// For an embedding, in place of any token.
    pool: Option<Pool>,
}

impl Running {
    /// How many of the likeliest tokens are enough for it. `None` if it needs all logits.
    fn candidates(&self) -> Option<usize> {
        self.reply.candidates().filter(|_| self.logprobs.is_none())
    }
}

impl Engine {
    pub(super) fn new(model: Model, executor: Executor, options: &EngineOptions) -> Self {
        let capacity = Capacity {
            page_rows: PAGE_ROWS,
            pages: executor.layout.pages(),
            slots: executor.layout.slots,
            page_bytes: executor.page_bytes,
            slot_bytes: executor.slot_bytes,
            host_bytes: options.host_cache_bytes,
        };
        Self {
            scheduler: Scheduler::new(capacity, executor.layout.sizes.batch, executor.stages),
            executor,
            model,
            requests: BTreeMap::new(),
            in_flight: VecDeque::new(),
            events: Vec::new(),
            next_id: 0,
        }
    }

    /// The most tokens of one request, and of all running ones together.
    pub fn context(&self) -> usize {
        self.executor.layout.sizes.context
    }

    /// Queues a request, or refuses it at once. It starts when there is room, in the order of arrival.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.context(), self.executor.vocabulary)?;
        let Request { mut prompt, options, logprobs, snapshots, tokens_only, is_embedding } = request;
        let reply = Reply::new(&prompt, &options, self.executor.vocabulary)?;
        if !tokens_only {
            self.model.tokenizer()?;
        }
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let pooling = is_embedding.then(|| self.model.embedder().pooling);
        // In a decoder, later tokens change nothing of the first one's state.
        if pooling == Some(Pooling::First) {
            prompt.truncate(1);
        }
        let pool = pooling.map(|_| Pool::default());
        let running = Running { prompt_tokens: prompt.len(), reported: 0, reply, logprobs, tokens_only, pool };
        self.requests.insert(id, running);
        let chunk = self.executor.step_size(prompt.len());
        self.scheduler.add(id, prompt, &snapshots, chunk);
        // The cache has keys and values, and no hidden states.
        if pooling == Some(Pooling::Mean) {
            self.scheduler.forbid_reuse(id);
        }
        Ok(id)
    }

    /// Ends a request, wherever it is. Its next and last event says so. One that has ended is left alone.
    pub fn cancel(&mut self, id: RequestId) {
        self.end(id, StopReason::Cancelled, None);
    }

    /// Whether every request has ended, and all events have been returned.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.events.is_empty()
    }

    /// What it holds now.
    pub fn stats(&self) -> EngineStats {
        self.scheduler.stats()
    }

    /// Computes one batch, and returns what has happened since the last call, which may be nothing.
    ///
    /// An error is a device's, and belongs to no request. They are all kept: if the fault passes, later steps
    /// compute them again, and go on where their events left off.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.advance().inspect_err(|_| {
            self.executor.abandon();
            self.in_flight.clear();
            self.scheduler.restart();
        })?;
        Ok(std::mem::take(&mut self.events))
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.executor.traffic()
    }

    fn advance(&mut self) -> Result<()> {
        while self.in_flight.len() < self.executor.depth()
            && let Some(Scheduled { moves, batch, entries }) = self.scheduler.schedule()
        {
            let wanted = match entries.split_last() {
                _ if entries.iter().any(|entry| self.pools_every_row(entry)) => Wanted::AllRows,
                Some((last, others)) if !others.iter().any(|entry| entry.draws) => {
                    if last.draws {
                        Wanted::LastRow
                    } else {
                        Wanted::NoRow
                    }
                }
                _ => Wanted::AllRows,
            };
            self.executor.submit(Pass { moves, batch, wanted })?;
            self.in_flight.push_back(entries);
        }
        let Some(entries) = self.in_flight.pop_front() else { return Ok(()) };
        let last_row = self.executor.finish()?;

        // Counted from the end, since a pass that wants only its last row may have moved that one.
        let mut rows_after: usize = entries.iter().map(|entry| entry.positions.len()).sum();
        let mut draws = Vec::new();
        let mut embeddings = Vec::new();
        for entry in &entries {
            rows_after -= entry.positions.len();
            match self.requests.get(&entry.request).map(|running| &running.pool) {
                Some(None) if entry.draws => draws.push((last_row - rows_after, entry.request)),
                Some(Some(_)) if entry.draws || self.pools_every_row(entry) => {
                    embeddings.push((last_row - rows_after, entry));
                }
                _ => {}
            }
        }
        // With tokens to draw, the head goes into the device's queue before anything is waited for.
        if draws.is_empty() {
            self.executor.wait()?;
        }
        entries.iter().for_each(|entry| self.report_progress(entry));
        let together = self.executor.layout.sizes.logit_rows;
        for neighbours in draws.chunk_by(|a, b| a.0 + 1 == b.0) {
            neighbours.chunks(together).try_for_each(|draws| self.draw_rows(draws))?;
        }
        embeddings.into_iter().try_for_each(|(last_row, entry)| self.pool_rows(last_row, entry))
    }

    fn pools_every_row(&self, entry: &Entry) -> bool {
        let is_embedding = self.requests.get(&entry.request).is_some_and(|running| running.pool.is_some());
        is_embedding && self.model.embedder().pooling == Pooling::Mean
    }

    /// Adds a span's hidden states to its embedding, and ends the request after its last span.
    fn pool_rows(&mut self, last_row: usize, entry: &Entry) -> Result<()> {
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

    fn report_progress(&mut self, entry: &Entry) {
        let Some(running) = self.requests.get_mut(&entry.request) else { return };
        let progress = Progress { done: entry.positions.end.min(running.prompt_tokens), total: running.prompt_tokens };
        if progress.done > running.reported {
            running.reported = progress.done;
            let (_, reused_tokens) = self.scheduler.sequence(entry.request);
            self.events.push(Event::Prompt { request: entry.request, progress, reused_tokens });
        }
    }

    /// Draws a token for each of some consecutive rows.
    fn draw_rows(&mut self, draws: &[(usize, RequestId)]) -> Result<()> {
        let top_k = draws.iter().try_fold(1, |most, (_, id)| Some(self.requests[id].candidates()?.max(most)));
        let first_row = draws[0].0;
        let mut numbers = Vec::new();
        self.executor.logits(first_row..first_row + draws.len(), top_k, &mut numbers)?;
        for (&(_, id), row) in draws.iter().zip(numbers.chunks(numbers.len() / draws.len())) {
            match self.draw(id, row, top_k.is_some()) {
                Ok(None) => {}
                Ok(Some(reason)) => self.end(id, reason, None),
                Err(error) => self.end(id, StopReason::Failed, Some(error)),
            }
        }
        Ok(())
    }

    /// `row` has a request's logits, or else its candidates. Returns what ends the request, if anything does.
    fn draw(&mut self, id: RequestId, row: &[f32], has_candidates: bool) -> Result<Option<StopReason>> {
        let context = self.context();
        let Some(running) = self.requests.get_mut(&id) else { return Ok(None) };
        if running.reply.is_at_limit() {
            return Ok(Some(StopReason::TokenLimit));
        }
        let (tokens, _) = self.scheduler.sequence(id);
        let is_full = tokens.len() == context;
        let token = if has_candidates { running.reply.sampler.draw(row)? } else { running.reply.draw(tokens, row)? };
        let text = match running.tokens_only {
            true => {
                running.reply.tokens.push(token);
                String::new()
            }
            false => running.reply.push(token, self.model.tokenizer()?),
        };
        let logprobs = running.logprobs.map(|count| Logprobs::new(row, token, count));
        self.events.push(Event::Token { request: id, token, text, logprobs });
        let at_limit = running.reply.is_at_limit().then_some(StopReason::TokenLimit);
        let reason = running.reply.stop_reason.or(at_limit).or(is_full.then_some(StopReason::ContextFull));
        if reason.is_none() {
            self.scheduler.push_token(id, token);
        }
        Ok(reason)
    }

    fn end(&mut self, id: RequestId, reason: StopReason, error: Option<Error>) {
        let Some(mut running) = self.requests.remove(&id) else { return };
        // A reply that has ended by itself holds nothing back.
        let text = if running.reply.stop_reason.is_some() { String::new() } else { running.reply.stop(reason) };
        let reused_tokens = self.scheduler.remove(id);
        let stop_string = running.reply.stop_string().map(str::to_owned);
        self.events.push(Event::Finished { request: id, reason, text, reused_tokens, stop_string, error });
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.stats()).finish()
    }
}
