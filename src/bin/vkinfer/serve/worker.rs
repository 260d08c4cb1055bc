//! The thread that owns the engine. It takes jobs between steps, and loads the model again if a device fails.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use tokio::sync::{OwnedSemaphorePermit, mpsc::UnboundedSender};
use vkinfer::{Engine, Event, Logprobs, Model, Request, RequestId, StopReason, Tokenizer, internal};

use super::{Args, Loaded, Server, error::ApiError};
use crate::{drafts, hints, terminal};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// A request's place among those that run or wait.
pub type Place = Arc<OwnedSemaphorePermit>;

pub enum Command {
    Run(Box<Request>, Client),
    Stop,
}

/// Whoever waits for a request. When the receiver is dropped, the request is cancelled.
pub struct Client {
    /// A reply is no longer than the context, so this needs no bound.
    updates: UnboundedSender<Update>,
    _place: Place,
    prompt_tokens: usize,
    generated_tokens: usize,
    queued: Instant,
    last_token: Option<Instant>,
}

impl Client {
    pub fn new(request: &Request, updates: UnboundedSender<Update>, place: Place) -> Self {
        let prompt_tokens = request.prompt.len();
        Self { updates, _place: place, prompt_tokens, generated_tokens: 0, queued: Instant::now(), last_token: None }
    }

    fn send(&self, update: Update) {
        // That it has left is noticed before the next step.
        let _ = self.updates.send(update);
    }
}

pub enum Update {
    Text(String, Option<TokenOdds>),
    Embedding(Vec<f32>),
    Finished(Outcome),
    Failed(ApiError),
}

/// A token, and the likeliest ones in its place.
pub struct TokenOdds {
    pub chosen: Candidate,
    pub top: Vec<Candidate>,
}

pub struct Candidate {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

pub struct Outcome {
    pub reason: StopReason,
    pub stop_string: Option<String>,
    pub prompt_tokens: usize,
    pub reused_tokens: usize,
    pub generated_tokens: usize,
}

impl Outcome {
    pub fn is_cut_short(&self) -> bool {
        matches!(self.reason, StopReason::TokenLimit | StopReason::ContextFull)
    }
}

pub struct Worker {
    server: Arc<Server>,
    args: Args,
    inbox: mpsc::Receiver<Command>,
    clients: BTreeMap<RequestId, Client>,
}

impl Worker {
    pub fn new(server: Arc<Server>, args: Args, inbox: mpsc::Receiver<Command>) -> Self {
        Self { server, args, inbox, clients: BTreeMap::new() }
    }

    /// Returns when it is told to stop, or if the first load fails.
    pub fn run(mut self, on_ready: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut model, mut engine) = self.load()?;
        on_ready()?;
        loop {
            let outcome = self.serve(&mut engine, &model);
            // The devices are released only once nothing has the model.
            *self.server.loaded.write() = None;
            drop((engine, model));
            let Err(error) = outcome else { return Ok(()) };
            self.server.metrics.set_stats(None);
            self.server.metrics.reloads.inc();
            std::mem::take(&mut self.clients).values().for_each(|it| it.send(Update::Failed(ApiError::unavailable())));
            if self.args.model.name.is_stdin() {
                bail!("{error}. A model from standard input cannot be loaded again; give a file");
            }
            tracing::warn!("{error}. Loading the model again");
            (model, engine) = self.load_again();
            terminal::note("the model is loaded, and serving goes on");
        }
    }

    fn load(&self) -> Result<(Model, Engine)> {
        // The tokenizer is built here, so that no request waits for it.
        let (file, gpus, ()) = self.args.model.open(|file| Ok(file.tokenizer().map(drop)?))?;
        let defaults = self.args.sampling.options(file.recommended_sampling());
        let mut options = self.args.model.options(&gpus);
        options.parallel = self.args.parallel.get();
        let model = self.args.drafts.load(&self.args.model.name, file, options)?;
        let engine = model.engine(&self.args.engine_options())?;
        self.server.metrics.set_stats(Some(engine.stats()));
        let vocabulary = model.info().vocabulary;
        *self.server.loaded.write() =
            Some(Loaded { model: model.clone(), context: engine.context(), vocabulary, defaults });
        Ok((model, engine))
    }

    /// A card can take a while to come back from a reset.
    fn load_again(&self) -> (Model, Engine) {
        let mut pause = FIRST_RETRY;
        loop {
            // These were accepted just before the fault. A dropped job tells its client to try again.
            self.inbox.try_iter().for_each(drop);
            match self.load() {
                Ok(loaded) => return loaded,
                Err(error) => tracing::warn!("{}. Trying again in {} s", hints::with_flags(&error), pause.as_secs()),
            }
            thread::sleep(pause);
            pause = LONGEST_RETRY.min(2 * pause);
        }
    }

    /// An error is a device's.
    fn serve(&mut self, engine: &mut Engine, model: &Model) -> vkinfer::Result<()> {
        let tokenizer = model.tokenizer()?;
        loop {
            let awaited = engine.is_idle().then(|| self.inbox.recv().unwrap_or(Command::Stop));
            for command in awaited.into_iter().chain(self.inbox.try_iter()) {
                let Command::Run(request, client) = command else { return Ok(()) };
                match engine.add(*request) {
                    Ok(id) => drop(self.clients.insert(id, client)),
                    Err(error) => client.send(Update::Failed(error.into())),
                }
            }
            self.clients.iter().filter(|(_, client)| client.updates.is_closed()).for_each(|(&id, _)| engine.cancel(id));
            // A step can take seconds, in which those that have just come should show as waiting.
            self.server.metrics.set_stats(Some(engine.stats()));
            let events = engine.step()?;
            self.server.metrics.set_stats(Some(engine.stats()));
            events.into_iter().for_each(|event| self.pass_on(event, tokenizer));
        }
    }

    fn pass_on(&mut self, event: Event, tokenizer: &Tokenizer) {
        let metrics = &self.server.metrics;
        let id = event.request();
        let Some(client) = self.clients.get_mut(&id) else { return };
        match event {
            Event::Token { token, text, logprobs, .. } => {
                match client.last_token.replace(Instant::now()) {
                    Some(last) => metrics.between_tokens.observe(last.elapsed()),
                    None => metrics.first_token.observe(client.queued.elapsed()),
                }
                metrics.generated_tokens.inc();
                client.generated_tokens += 1;
                // The token that ends the text is no part of it.
                let logprobs = logprobs.filter(|_| !tokenizer.ends_text(token));
                client.send(Update::Text(text, logprobs.map(|logprobs| odds(token, &logprobs, tokenizer))));
            }
            Event::Embedding { vector, .. } => client.send(Update::Embedding(vector)),
            Event::Finished { reason, text, reused_tokens, stop_string, error, drafts, .. } => {
                let Client { prompt_tokens, generated_tokens, queued, .. } = *client;
                metrics.prompt_tokens.inc_by(prompt_tokens as u64);
                metrics.reused_tokens.inc_by(reused_tokens as u64);
                metrics.cancelled_requests.inc_by(u64::from(reason == StopReason::Cancelled));
                metrics.reply_passes.inc_by(drafts.passes as u64);
                metrics.drafted_tokens.inc_by(drafts.drafted as u64);
                metrics.accepted_tokens.inc_by(drafts.accepted as u64);
                metrics.request.observe(queued.elapsed());
                tracing::info!(
                    "{prompt_tokens} tokens in, {reused_tokens} of them cached, {generated_tokens} out, in {:.2} s: \
                     {reason:?}; {}",
                    queued.elapsed().as_secs_f64(),
                    drafts::describe(&drafts)
                );
                let outcome = Outcome { reason, stop_string, prompt_tokens, reused_tokens, generated_tokens };
                let updates = client.updates.clone();
                // Its place is free before its client hears of the end, and can send the next request.
                self.clients.remove(&id);
                let _ = updates.send(Update::Text(text, None));
                let _ = updates.send(error.map_or(Update::Finished(outcome), |error| Update::Failed(error.into())));
            }
            _ => {}
        }
    }
}

fn odds(token: u32, logprobs: &Logprobs, tokenizer: &Tokenizer) -> TokenOdds {
    let candidate = |token, logprob| Candidate { bytes: internal::token_bytes(tokenizer, token).to_vec(), logprob };
    let top = logprobs.top.iter().map(|&(token, logprob)| candidate(token, logprob));
    TokenOdds { chosen: candidate(token, logprobs.chosen), top: top.collect() }
}
