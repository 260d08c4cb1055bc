//! `/v1/completions`, and what it shares with chat completions.

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use vkinfer::{Grammar, ReplyPart, Request};

use super::{
    Loaded, Server,
    error::{ApiError, Result, Shape},
    generation::{self, Events, Generation, Writer},
    request::{self, Input, Inputs},
    routes::Work,
    worker::{Candidate, Outcome, TokenOdds},
};

const OBJECT: &str = "text_completion";

#[derive(Deserialize)]
struct Body {
    prompt: Inputs,
    logprobs: Option<usize>,
}

pub fn read(server: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let Body { prompt, logprobs } = request::fields(body)?;
    request::refuse(body, "n", &[json!(1)])?;
    request::refuse(body, "best_of", &[json!(1)])?;
    request::refuse(body, "echo", &[json!(false)])?;
    request::refuse(body, "suffix", &[json!("")])?;
    let tokenizer = loaded.model.tokenizer()?;
    let tokens = match <[Input; 1]>::try_from(prompt.into_list()) {
        Ok([Input::Text(text)]) => tokenizer.encode_prompt(&text)?,
        Ok([Input::Tokens(tokens)]) => tokens,
        Err(_) => return Err(ApiError::invalid("a request may have only one prompt; send each in its own")),
    };
    let mut options = request::generate_options(loaded, body)?;
    let constraint = request::constraint(body, &body["response_format"])?;
    options.grammar = constraint.map(|constraint| Grammar::new(&constraint, tokenizer)).transpose()?;
    let mut request = Request::new(tokens, options);
    request.logprobs = request::logprobs(logprobs)?;
    let writer = TextWriter {
        envelope: Envelope::new("cmpl-", server, body),
        text: String::new(),
        letters: 0,
        odds: logprobs.map(|_| Vec::new()),
        sent_odds: 0,
    };
    Generation { request, parser: None, has_single_call: false }.written_by(writer, loaded, body)
}

/// What is around the choices, in a body and in each event.
pub struct Envelope {
    id: String,
    created: u64,
    model: String,
    streams_usage: bool,
}

impl Envelope {
    pub fn new(id_prefix: &str, server: &Server, body: &Json) -> Self {
        Self {
            id: generation::new_id(id_prefix),
            created: generation::unix_time(),
            model: server.name.clone(),
            streams_usage: body["stream_options"]["include_usage"] == true,
        }
    }

    pub fn with(&self, object: &str, choices: Vec<Json>) -> Json {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    pub fn with_usage(&self, object: &str, choices: Vec<Json>, outcome: &Outcome) -> Json {
        let mut body = self.with(object, choices);
        body["usage"] = json!({
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.generated_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": outcome.reused_tokens},
        });
        body
    }

    pub fn end_stream(&self, object: &str, outcome: &Outcome, events: &mut Events) {
        if self.streams_usage {
            events.data(self.with_usage(object, Vec::new(), outcome));
        }
        events.data("[DONE]");
    }

    pub fn fail(error: &ApiError, events: &mut Events) {
        events.data(error.body(Shape::OpenAi));
    }
}

struct TextWriter {
    envelope: Envelope,
    text: String,
    /// Characters of `text`.
    letters: usize,
    /// For each token, with its offset in the text, if they are wanted.
    odds: Option<Vec<(usize, TokenOdds)>>,
    sent_odds: usize,
}

impl TextWriter {
    fn choice(&self, text: &str, first_token: usize, finish_reason: Option<&str>) -> Vec<Json> {
        let spelling = |candidate: &Candidate| String::from_utf8_lossy(&candidate.bytes).into_owned();
        let top = |odds: &TokenOdds| {
            // Parts of characters share a spelling, and the likeliest stands for them.
            let mut top = Map::new();
            for candidate in &odds.top {
                top.entry(spelling(candidate)).or_insert(candidate.logprob.into());
            }
            top
        };
        let logprobs = self.odds.as_ref().map(|odds| &odds[first_token..]).map(|odds| {
            json!({
                "tokens": Vec::from_iter(odds.iter().map(|(_, odds)| spelling(&odds.chosen))),
                "token_logprobs": Vec::from_iter(odds.iter().map(|(_, odds)| odds.chosen.logprob)),
                "top_logprobs": Vec::from_iter(odds.iter().map(|(_, odds)| top(odds))),
                "text_offset": Vec::from_iter(odds.iter().map(|(offset, _)| offset)),
            })
        });
        vec![json!({"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})]
    }

    fn chunk(&mut self, text: &str, finish_reason: Option<&str>, events: &mut Events) {
        events.data(self.envelope.with(OBJECT, self.choice(text, self.sent_odds, finish_reason)));
        self.sent_odds = self.odds.as_ref().map_or(0, Vec::len);
    }
}

impl Writer for TextWriter {
    fn start(&mut self, _: &mut Events) {}

    fn part(&mut self, part: ReplyPart, events: &mut Events) {
        if let ReplyPart::Text(text) = part {
            self.chunk(&text, None, events);
            self.letters += text.chars().count();
            self.text += &text;
        }
    }

    fn odds(&mut self, odds: TokenOdds) {
        self.odds.get_or_insert_default().push((self.letters, odds));
    }

    fn finish(&mut self, outcome: &Outcome, events: &mut Events) -> Json {
        let finish_reason = Some(if outcome.is_cut_short() { "length" } else { "stop" });
        self.chunk("", finish_reason, events);
        self.envelope.end_stream(OBJECT, outcome, events);
        self.envelope.with_usage(OBJECT, self.choice(&self.text, 0, finish_reason), outcome)
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::fail(error, events);
    }
}
