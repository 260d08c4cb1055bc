//! `/v1/chat/completions`

use serde::Deserialize;
use serde_json::{Value as Json, json};
use vkinfer::{Message, ReplyPart, Tool};

use super::{
    Loaded, Server,
    completions::Envelope,
    error::{ApiError, Result},
    generation::{Events, Generation, Writer},
    request,
    routes::Work,
    worker::{Candidate, Outcome, TokenOdds},
};
use crate::conversation::Function;

#[derive(Deserialize)]
struct Body {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
}

#[derive(Deserialize)]
struct ChatMessage {
    role: String,
    #[serde(default)]
    content: Json,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<ChatCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
struct ChatCall {
    #[serde(default)]
    id: String,
    function: CalledFunction,
}

#[derive(Deserialize)]
struct CalledFunction {
    name: String,
    #[serde(default)]
    arguments: Json,
}

#[derive(Deserialize)]
struct ChatTool {
    function: Function,
}

impl ChatMessage {
    fn read(self) -> Result<Message> {
        let mut message = Message::new(request::role(&self.role)?, request::text(&self.content)?);
        message.reasoning = self.reasoning_content.or(self.reasoning).unwrap_or_default();
        for ChatCall { id, function } in self.tool_calls.into_iter().flatten() {
            message.tool_calls.push(request::earlier_call(&id, &function.name, &function.arguments)?);
        }
        message.tool_call_id = self.tool_call_id;
        Ok(message)
    }
}

pub fn read(server: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let Body { messages, tools, logprobs, top_logprobs } = request::fields(body)?;
    request::refuse(body, "n", &[json!(1)])?;
    request::refuse(body, "modalities", &[json!(["text"])])?;
    request::refuse(body, "functions", &[json!([])])?;
    let mut messages = messages.into_iter().map(ChatMessage::read).collect::<Result<Vec<_>>>()?;
    let mut options = request::chat_options(server, body, &body["response_format"], &body["reasoning_effort"])?;
    options.tools = tools.into_iter().flatten().map(|tool| Tool::from(tool.function)).collect();
    let chosen = body["tool_choice"]["function"]["name"].as_str().map(str::to_owned);
    options.tool_choice = request::tool_choice(&body["tool_choice"], chosen)?;
    options.prefill = request::take_prefill(&mut messages);

    let mut generation = Generation::of_chat(loaded, body, &messages, &options)?;
    generation.request.logprobs = request::logprobs((logprobs == Some(true)).then(|| top_logprobs.unwrap_or(0)))?;
    let writer = ChatWriter {
        envelope: Envelope::new("chatcmpl-", server, body),
        reasoning: String::new(),
        content: String::new(),
        calls: Vec::new(),
        odds: generation.request.logprobs.map(|_| Vec::new()),
        sent_odds: 0,
    };
    generation.written_by(writer, loaded, body)
}

const CHUNK: &str = "chat.completion.chunk";

struct ChatWriter {
    envelope: Envelope,
    reasoning: String,
    content: String,
    calls: Vec<Json>,
    /// For each token, if they are wanted.
    odds: Option<Vec<Json>>,
    sent_odds: usize,
}

impl ChatWriter {
    fn chunk(&mut self, delta: Json, finish_reason: Option<&str>, events: &mut Events) {
        let logprobs = self.odds.as_ref().map(|odds| json!({"content": odds[self.sent_odds..]}));
        self.sent_odds = self.odds.as_ref().map_or(0, Vec::len);
        let choice = json!({"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason});
        events.data(self.envelope.with(CHUNK, vec![choice]));
    }
}

impl Writer for ChatWriter {
    fn start(&mut self, events: &mut Events) {
        self.chunk(json!({"role": "assistant", "content": null}), None, events);
    }

    fn part(&mut self, part: ReplyPart, events: &mut Events) {
        let delta = match part {
            ReplyPart::Reasoning(text) => {
                self.reasoning += &text;
                json!({"reasoning_content": text})
            }
            ReplyPart::Text(text) => {
                self.content += &text;
                json!({"content": text})
            }
            ReplyPart::ToolCall(call) => {
                let function = json!({"name": call.name, "arguments": Json::Object(call.arguments).to_string()});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                self.calls.push(call.clone());
                call["index"] = json!(self.calls.len() - 1);
                json!({"tool_calls": [call]})
            }
            _ => return,
        };
        self.chunk(delta, None, events);
    }

    fn odds(&mut self, odds: TokenOdds) {
        let describe = |Candidate { bytes, logprob }: &Candidate| json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes});
        let mut entry = describe(&odds.chosen);
        entry["top_logprobs"] = odds.top.iter().map(describe).collect();
        self.odds.get_or_insert_default().push(entry);
    }

    fn finish(&mut self, outcome: &Outcome, events: &mut Events) -> Json {
        let finish_reason = match (outcome.is_cut_short(), self.calls.is_empty()) {
            (true, _) => "length",
            (false, true) => "stop",
            (false, false) => "tool_calls",
        };
        self.chunk(json!({}), Some(finish_reason), events);
        self.envelope.end_stream(CHUNK, outcome, events);

        let has_only_calls = self.content.is_empty() && !self.calls.is_empty();
        let mut message = json!({"role": "assistant", "content": (!has_only_calls).then_some(&self.content)});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = json!(self.reasoning);
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = json!(self.calls);
        }
        let logprobs = self.odds.as_ref().map(|odds| json!({"content": odds}));
        let choice = json!({"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish_reason});
        self.envelope.with_usage("chat.completion", vec![choice], outcome)
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::fail(error, events);
    }
}
