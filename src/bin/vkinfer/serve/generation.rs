//! Takes a reply from the engine to a client, as a stream of events or as one body.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use serde_json::Value as Json;
use tokio::{
    sync::mpsc::{self, UnboundedReceiver},
    time::Instant,
};
use vkinfer::{ChatOptions, Message, ReplyParser, ReplyPart, Request, internal};

use super::{
    Loaded, Server,
    error::{ApiError, Result},
    request,
    routes::{self, Work},
    worker::{Client, Command, Outcome, Place, TokenOdds, Update},
};

/// Proxies and clients give up on a silent stream after half a minute or more.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// One protocol's account of a reply. It writes the events as they come, and gathers the whole body too.
pub trait Writer: Send {
    fn start(&mut self, events: &mut Events);

    fn part(&mut self, part: ReplyPart, events: &mut Events);

    /// Comes before the parts that the token completes.
    fn odds(&mut self, _odds: TokenOdds) {}

    fn keep_alive(&mut self, events: &mut Events) {
        events.0 += ": keep-alive\n\n";
    }

    /// Returns the body for a client that does not stream.
    fn finish(&mut self, outcome: &Outcome, events: &mut Events) -> Json;

    fn fail(&mut self, error: &ApiError, events: &mut Events);
}

/// Server-sent events that are yet to be sent.
#[derive(Default)]
pub struct Events(String);

impl Events {
    /// An event with no name, as in OpenAI's completions.
    pub fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// An event that is named by its `type`.
    pub fn typed(&mut self, data: Json) {
        self.0 += &format!("event: {}\n", request::kind(&data));
        self.data(data);
    }
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Hands a request to the engine's thread.
pub fn submit(server: &Server, request: Request, place: Place) -> UnboundedReceiver<Update> {
    let (sender, updates) = mpsc::unbounded_channel();
    let client = Client::new(&request, sender, place);
    // If the thread has gone, the receiver finds the channel closed.
    let _ = server.commands.send(Command::Run(Box::new(request), client));
    updates
}

/// The next update. If none will come, the model is being loaded again.
pub async fn receive(updates: &mut UnboundedReceiver<Update>) -> Update {
    updates.recv().await.unwrap_or_else(|| Update::Failed(ApiError::unavailable()))
}

/// A request that is ready for the engine.
pub struct Generation {
    pub request: Request,
    /// `None` for plain text.
    pub parser: Option<ReplyParser>,
    /// Whether calls after the first are left out.
    pub has_single_call: bool,
}

impl Generation {
    pub fn of_chat(loaded: &Loaded, body: &Json, messages: &[Message], options: &ChatOptions) -> Result<Self> {
        if messages.is_empty() {
            return Err(ApiError::invalid("the conversation has no messages"));
        }
        let generate = request::generate_options(loaded, body)?;
        let prompt = loaded.model.tokenizer()?.prepare_chat(messages, options)?;
        let has_single_call =
            body["parallel_tool_calls"] == false || body["tool_choice"]["disable_parallel_tool_use"] == true;
        Ok(Self { request: Request::chat(&prompt, &generate), parser: Some(prompt.parser()), has_single_call })
    }

    /// Refuses now what the engine would, while the status can still say so.
    pub fn written_by(self, writer: impl Writer + 'static, loaded: &Loaded, body: &Json) -> Result<Work> {
        #[derive(serde::Deserialize)]
        struct Streaming {
            stream: Option<bool>,
        }
        let Streaming { stream } = request::fields(body)?;
        internal::check_request(&self.request, loaded.context, loaded.vocabulary)?;
        let Self { request, parser, has_single_call } = self;
        let reply = Reply { parser, writer: Box::new(writer), events: Events::default(), has_single_call, calls: 0 };
        Ok(Work::Generate(Box::new(Job { request, reply, is_streamed: stream == Some(true) })))
    }
}

pub struct Job {
    request: Request,
    reply: Reply,
    is_streamed: bool,
}

impl Job {
    /// If the client leaves, this future or the body is dropped, and with it the receiver of the updates.
    pub async fn respond(self, server: &Server, place: Place) -> Result<Response> {
        let Self { request, mut reply, is_streamed } = self;
        let mut updates = submit(server, request, place);
        reply.writer.start(&mut reply.events);
        if !is_streamed {
            loop {
                if let Some(body) = reply.take(receive(&mut updates).await)? {
                    return Ok(routes::json_response(&body));
                }
                reply.events.0.clear();
            }
        }
        let stream = futures_util::stream::unfold(Some((reply, updates)), async |state| {
            let (mut reply, mut updates) = state?;
            let goes_on = reply.wait_for_events(&mut updates).await;
            let events = std::mem::take(&mut reply.events.0);
            Some((Ok::<_, Infallible>(events), goes_on.then_some((reply, updates))))
        });
        let headers = [
            (header::CONTENT_TYPE, "text/event-stream"),
            (header::CACHE_CONTROL, "no-cache"),
            // Or nginx holds the events back.
            (header::HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        Ok((headers, Body::from_stream(stream)).into_response())
    }
}

struct Reply {
    parser: Option<ReplyParser>,
    writer: Box<dyn Writer>,
    events: Events,
    has_single_call: bool,
    calls: usize,
}

impl Reply {
    /// Returns whether more will follow.
    async fn wait_for_events(&mut self, updates: &mut UnboundedReceiver<Update>) -> bool {
        // Tokens may come and give no event, as those of a long call do.
        let deadline = Instant::now() + KEEP_ALIVE;
        while self.events.0.is_empty() {
            match tokio::time::timeout_at(deadline, receive(updates)).await.map(|update| self.take(update)) {
                Err(_) => self.writer.keep_alive(&mut self.events),
                Ok(Ok(None)) => {}
                Ok(Ok(Some(_))) => return false,
                Ok(Err(error)) => {
                    self.writer.fail(&error, &mut self.events);
                    return false;
                }
            }
        }
        true
    }

    /// Returns the whole body after the last update.
    fn take(&mut self, update: Update) -> Result<Option<Json>> {
        match update {
            Update::Text(text, odds) => {
                odds.into_iter().for_each(|odds| self.writer.odds(odds));
                let parts = match &mut self.parser {
                    Some(parser) => parser.push(&text),
                    None => Vec::from_iter((!text.is_empty()).then_some(ReplyPart::Text(text))),
                };
                self.write(parts);
                Ok(None)
            }
            Update::Finished(outcome) => {
                let parts = self.parser.as_mut().map(ReplyParser::finish).unwrap_or_default();
                self.write(parts);
                Ok(Some(self.writer.finish(&outcome, &mut self.events)))
            }
            Update::Embedding(_) => Ok(None),
            Update::Failed(error) => Err(error),
        }
    }

    fn write(&mut self, parts: Vec<ReplyPart>) {
        for part in parts {
            let is_call = matches!(part, ReplyPart::ToolCall(_));
            self.calls += usize::from(is_call);
            if !(is_call && self.has_single_call && self.calls > 1) {
                self.writer.part(part, &mut self.events);
            }
        }
    }
}
