//! Many sequences at once: takes the scheduler's passes through an executor, and draws their tokens.

mod draws;
mod embeddings;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use super::Model;
use crate::{
    DraftStats, EngineStats, Error, Event, Progress, Request, RequestId, Result, Speculation, StopReason,
    backend::Batch,
    cache::{Capacity, Move},
    draft::{Drafts, Follower, Guesser},
    engine::{Drafting, Entry, Opening, Scheduled, Scheduler},
    exec::{Executor, Pass, Traffic, Wanted},
    plan::{MOST_CHECKED_ROWS, PAGE_ROWS},
    sample::{Pool, Pooling, Reply},
    units::MIB,
};

/// How an [`Engine`] uses the host, and drafts. [`LoadOptions`](crate::LoadOptions) decides what it has on the devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most host memory for evicted pages and for snapshots. It is taken as it is needed. By default 2 GiB.
    ///
    /// A model with sliding windows or recurrent layers reuses no prefix unless a snapshot fits.
    pub host_cache_bytes: usize,
    /// The most tokens in a draft, with [`LoadOptions::speculation`](crate::LoadOptions::speculation). Each is as long
    /// as pays, up to this. By default 15, which is also the limit.
    pub longest_draft: usize,
    /// Makes every draft as long as it can be, whatever that costs.
    #[doc(hidden)]
    pub always_drafts: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { host_cache_bytes: 2048 * MIB, longest_draft: MOST_CHECKED_ROWS - 1, always_drafts: false }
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
    drafts: Option<Drafts>,
    /// The oldest first.
    in_flight: VecDeque<InFlight>,
    /// Those that the next step returns.
    events: Vec<Event>,
    next_id: u64,
}

struct InFlight {
    entries: Vec<Entry>,
    /// The pass, if a model that drafts is to follow it.
    to_follow: Option<(Vec<Move>, Batch)>,
    /// When it was submitted, as long as no other pass shares its time.
    alone_since: Option<Instant>,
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
    guesser: Guesser,
    drafts: DraftStats,
}

impl Running {
    /// How many of the likeliest tokens are enough for it. `None` if it needs all logits.
    fn candidates(&self) -> Option<usize> {
        self.reply.candidates().filter(|_| self.logprobs.is_none())
    }
}

impl Engine {
    pub(super) fn new(model: Model, executor: Executor, follower: Option<Executor>, options: &EngineOptions) -> Self {
        let both = || [&executor].into_iter().chain(&follower);
        let capacity = Capacity {
            page_rows: PAGE_ROWS,
            pages: executor.layout.pages(),
            slots: executor.layout.slots,
            page_bytes: both().map(|it| it.page_bytes).sum(),
            slot_bytes: both().map(|it| it.slot_bytes).sum(),
            host_bytes: options.host_cache_bytes,
        };
        let speculation = model.speculation();
        let longest =
            if speculation == Speculation::None { 0 } else { options.longest_draft.min(MOST_CHECKED_ROWS - 1) };
        let drafting = Drafting { longest, is_recurrent: executor.is_recurrent() };
        let uses_ngrams = speculation != Speculation::Mtp;
        Self {
            scheduler: Scheduler::new(capacity, executor.layout.sizes.batch, executor.stages, drafting),
            drafts: (longest > 0).then(|| Drafts::new(&executor, follower, uses_ngrams, !options.always_drafts)),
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
        let running = Running {
            prompt_tokens: prompt.len(),
            reported: 0,
            reply,
            logprobs,
            tokens_only,
            pool,
            guesser: Guesser::new(prompt.len()),
            drafts: DraftStats::default(),
        };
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
            self.follower().into_iter().for_each(Follower::abandon);
            self.in_flight.clear();
            self.scheduler.restart();
        })?;
        Ok(std::mem::take(&mut self.events))
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.executor.traffic()
    }

    fn follower(&mut self) -> Option<&mut Follower> {
        self.drafts.as_mut()?.follower.as_mut()
    }

    fn advance(&mut self) -> Result<()> {
        while self.in_flight.len() < self.executor.depth()
            && let Some(scheduled) = self.schedule()?
        {
            self.submit(scheduled)?;
        }
        let Some(InFlight { entries, to_follow, alone_since }) = self.in_flight.pop_front() else { return Ok(()) };
        let last_row = self.executor.finish()?;

        // Counted from the end, since a pass that wants only its last row may have moved that one.
        let rows: usize = entries.iter().map(Entry::rows).sum();
        let mut rows_after = rows;
        let mut draws = Vec::new();
        let mut embeddings = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            rows_after -= entry.rows();
            match self.requests.get(&entry.request).map(|running| &running.pool) {
                Some(None) if entry.draws => {
                    let last = last_row - rows_after;
                    draws.extend((last - entry.draft.len()..=last).map(|row| (row, index)));
                }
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
        let accepted = self.draw_all(&entries, &draws)?;
        embeddings.into_iter().try_for_each(|(last_row, entry)| self.pool_rows(last_row, entry))?;

        let Some(drafts) = &mut self.drafts else { return Ok(()) };
        if let Some(start) = alone_since.filter(|_| entries.iter().all(|entry| entry.is_decoding && entry.draws)) {
            drafts.observe_pass(rows, start.elapsed());
        }
        let Some((follower, (moves, batch))) = drafts.follower.as_mut().zip(to_follow) else { return Ok(()) };
        let states = if follower.needs_states() { self.executor.hidden_states(0..rows)? } else { Vec::new() };
        follower.follow(&moves, &batch, &entries, &accepted, &states)
    }

    fn schedule(&mut self) -> Result<Option<Scheduled>> {
        let Self { scheduler, drafts, requests, .. } = self;
        scheduler.schedule(|openings: &[Opening<'_>], rows: usize| {
            // Both are in the order of the requests.
            let is_open = |id: &RequestId| openings.iter().any(|opening| opening.request == *id);
            let guessers = requests.iter_mut().filter(|(id, _)| is_open(id)).map(|(_, running)| &mut running.guesser);
            drafts
                .as_mut()
                .map_or(Ok(Vec::new()), |drafts| drafts.propose(openings, &mut Vec::from_iter(guessers), rows))
        })
    }

    fn submit(&mut self, Scheduled { moves, batch, entries }: Scheduled) -> Result<()> {
        let needs_states = self.follower().is_some_and(|follower| follower.needs_states());
        let wanted = match entries.split_last() {
            _ if needs_states || entries.iter().any(|entry| self.pools_every_row(entry)) => Wanted::AllRows,
            // A short span takes the program that drafts do.
            Some((last, others)) if last.is_decoding || others.iter().any(|entry| entry.draws) => Wanted::AllRows,
            Some((last, _)) if last.draws => Wanted::LastRow,
            _ => Wanted::NoRow,
        };
        let to_follow = self.follower().map(|_| (moves.clone(), batch.clone()));
        self.in_flight.iter_mut().for_each(|earlier| earlier.alone_since = None);
        let alone_since = self.in_flight.is_empty().then(Instant::now);
        self.executor.submit(Pass::new(moves, batch, wanted))?;
        self.in_flight.push_back(InFlight { entries, to_follow, alone_since });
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

    fn end(&mut self, id: RequestId, reason: StopReason, error: Option<Error>) {
        let Some(mut running) = self.requests.remove(&id) else { return };
        // A reply that has ended by itself holds nothing back.
        let text = if running.reply.stop_reason.is_some() { String::new() } else { running.reply.stop(reason) };
        let reused_tokens = self.scheduler.remove(id);
        let stop_string = running.reply.stop_string().map(str::to_owned);
        self.events.push(Event::Finished {
            request: id,
            reason,
            text,
            reused_tokens,
            stop_string,
            error,
            drafts: running.drafts,
        });
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.stats()).finish()
    }
}
