//! Anthropic's `/v1/messages`, and `/v1/messages/count_tokens`.

use serde::Deserialize;
use serde_json::{Value as Json, json};
use vkinfer::{ChatOptions, Message, ReplyPart, Tool, ToolChoice};

use super::{
    Loaded, Server,
    error::{ApiError, Result, Shape},
    generation::{self, Events, Generation, Writer},
    request::{self, kind},
    routes::Work,
    worker::Outcome,
};
use crate::conversation::Function;

/// Claude Code's first system block. It differs in every request, and so would defeat the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// Clients drop a block of thinking that has no signature. Nothing here checks it.
const SIGNATURE: &str = "vkinfer";

#[derive(Deserialize)]
struct Body {
    messages: Vec<Turn>,
    tools: Option<Vec<Function>>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: Json,
}

pub fn read(server: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let (messages, options) = conversation(server, body)?;
    let generation = Generation::of_chat(loaded, body, &messages, &options)?;
    let usage = json!({"input_tokens": generation.request.prompt.len(), "output_tokens": 0});
    let message = json!({
        "id": generation::new_id("msg_"), "type": "message", "role": "assistant", "model": server.name,
        "content": [], "stop_reason": null, "stop_sequence": null, "usage": usage,
    });
    generation.written_by(MessageWriter { message, blocks: Vec::new(), open: None }, loaded, body)
}

pub fn count_tokens(server: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let (messages, options) = conversation(server, body)?;
    let prompt = loaded.model.tokenizer()?.prepare_chat(&messages, &options)?;
    Ok(Work::Done(json!({"input_tokens": prompt.tokens.len()})))
}

fn conversation(server: &Server, body: &Json) -> Result<(Vec<Message>, ChatOptions)> {
    let Body { messages: turns, tools } = request::fields(body)?;
    let system = without_billing_line(&request::text(&body["system"])?);
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| Message::system(system)));
    for turn in turns {
        messages.extend(turn.read()?);
    }

    let format = body["output_config"].get("format").unwrap_or(&body["output_format"]);
    let mut options = request::chat_options(server, body, format, &Json::Null)?;
    // A tool without a schema is one that Anthropic's own servers run, such as their web search.
    options.tools = tools.into_iter().flatten().filter(|tool| tool.parameters.is_some()).map(Tool::from).collect();
    options.tool_choice = match (kind(&body["tool_choice"]), body["tool_choice"]["name"].as_str()) {
        ("" | "auto", _) => ToolChoice::Auto,
        ("none", _) => ToolChoice::None,
        ("any", _) => ToolChoice::Required,
        ("tool", Some(name)) => ToolChoice::Named(name.to_owned()),
        _ => return Err(ApiError::invalid("tool_choice must be auto, none, any, or a tool with its name")),
    };
    options.thinking = match kind(&body["thinking"]) {
        "" => options.thinking,
        other => Some(other != "disabled"),
    };
    options.prefill = request::take_prefill(&mut messages);
    Ok((messages, options))
}

fn without_billing_line(system: &str) -> String {
    system.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_LINE)).collect()
}

impl Turn {
    /// The results of tools are messages of their own, which come before the user's text.
    fn read(self) -> Result<Vec<Message>> {
        let mut message = Message::new(request::role(&self.role)?, "");
        let mut results = Vec::new();
        let mut texts = Vec::new();
        for block in self.content.as_array().map_or(std::slice::from_ref(&self.content), Vec::as_slice) {
            let field = |name: &str| {
                let missing = || ApiError::invalid(format!("a block of type {} needs {name}", kind(block)));
                block[name].as_str().ok_or_else(missing)
            };
            match kind(block) {
                "thinking" => message.reasoning += field("thinking")?,
                // Only Anthropic's models can read it.
                "redacted_thinking" => {}
                "tool_use" => {
                    message.tool_calls.push(request::earlier_call(field("id")?, field("name")?, &block["input"])?);
                }
                "tool_result" => {
                    let prefix = if block["is_error"] == true { "Error: " } else { "" };
                    let content = format!("{prefix}{}", request::text(&block["content"])?);
                    results.push(Message::tool_result(field("tool_use_id")?, content));
                }
                _ => texts.push(request::part_text(block)?),
            }
        }
        message.content = texts.join("\n");
        let has_only_results = !results.is_empty() && texts.is_empty();
        results.extend((!has_only_results).then_some(message));
        Ok(results)
    }
}

struct MessageWriter {
    /// All but the content and the end.
    message: Json,
    /// Those that are complete.
    blocks: Vec<Json>,
    /// The type of the block that is being written, which is also the key of its text, and that text.
    open: Option<(&'static str, String)>,
}

impl MessageWriter {
    fn start_block(&self, block: Json, events: &mut Events) {
        events.typed(json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block}));
    }

    fn delta(&self, delta: Json, events: &mut Events) {
        events.typed(json!({"type": "content_block_delta", "index": self.blocks.len(), "delta": delta}));
    }

    fn stop_block(&mut self, block: Json, events: &mut Events) {
        events.typed(json!({"type": "content_block_stop", "index": self.blocks.len()}));
        self.blocks.push(block);
    }

    fn append(&mut self, kind: &'static str, piece: &str, events: &mut Events) {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.close(events);
            self.start_block(text_block(kind, "", ""), events);
        }
        self.open.get_or_insert((kind, String::new())).1 += piece;
        self.delta(json!({"type": format!("{kind}_delta"), kind: piece}), events);
    }

    fn close(&mut self, events: &mut Events) {
        let Some((kind, text)) = self.open.take() else { return };
        if kind == "thinking" {
            self.delta(json!({"type": "signature_delta", "signature": SIGNATURE}), events);
        }
        self.stop_block(text_block(kind, &text, SIGNATURE), events);
    }
}

fn text_block(kind: &str, text: &str, signature: &str) -> Json {
    match kind {
        "thinking" => json!({"type": kind, "thinking": text, "signature": signature}),
        _ => json!({"type": kind, "text": text}),
    }
}

impl Writer for MessageWriter {
    fn start(&mut self, events: &mut Events) {
        events.typed(json!({"type": "message_start", "message": self.message}));
    }

    fn part(&mut self, part: ReplyPart, events: &mut Events) {
        match part {
            ReplyPart::Reasoning(piece) => self.append("thinking", &piece, events),
            ReplyPart::Text(piece) => self.append("text", &piece, events),
            ReplyPart::ToolCall(call) => {
                self.close(events);
                let mut block = json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}});
                self.start_block(block.clone(), events);
                block["input"] = Json::Object(call.arguments);
                self.delta(json!({"type": "input_json_delta", "partial_json": block["input"].to_string()}), events);
                self.stop_block(block, events);
            }
            _ => {}
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.typed(json!({"type": "ping"}));
    }

    fn finish(&mut self, outcome: &Outcome, events: &mut Events) -> Json {
        self.close(events);
        let stop_reason = match outcome.reason {
            vkinfer::StopReason::TokenLimit => "max_tokens",
            vkinfer::StopReason::ContextFull => "model_context_window_exceeded",
            _ if self.blocks.iter().any(|block| kind(block) == "tool_use") => "tool_use",
            vkinfer::StopReason::StopString => "stop_sequence",
            _ => "end_turn",
        };
        // Here the cached tokens are not among the input tokens.
        let usage = json!({
            "input_tokens": outcome.prompt_tokens - outcome.reused_tokens,
            "cache_read_input_tokens": outcome.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": outcome.generated_tokens,
        });
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": outcome.stop_string});
        events.typed(json!({"type": "message_delta", "delta": delta, "usage": usage}));
        events.typed(json!({"type": "message_stop"}));

        let mut message = self.message.take();
        message["content"] = std::mem::take(&mut self.blocks).into();
        message["stop_reason"] = stop_reason.into();
        message["stop_sequence"] = json!(outcome.stop_string);
        message["usage"] = usage;
        message
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(error.body(Shape::Anthropic));
    }
}
