//! `/v1/responses`. Nothing is stored, so each request has the whole conversation.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use vkinfer::{ReplyPart, ToolCall};

use super::{
    Loaded, Server,
    error::{ApiError, Result, Shape},
    generation::{self, Events, Generation, Writer},
    request,
    responses_input::{self, CUSTOM_INPUT, Origin, Tools},
    routes::Work,
    worker::Outcome,
};

pub fn read(server: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    for field in ["previous_response_id", "conversation", "prompt"] {
        if !body[field].is_null() {
            let problem = format!("{field} is not supported, since this server stores nothing; send the whole input");
            return Err(ApiError::invalid(problem));
        }
    }
    request::refuse(body, "background", &[json!(false)])?;
    request::refuse(body, "top_logprobs", &[json!(0)])?;
    let messages = responses_input::messages(body)?;
    let tools = Tools::of_request(body)?;
    let mut options = request::chat_options(server, body, &body["text"]["format"], &body["reasoning"]["effort"])?;
    options.tools = tools.list;
    let choice = &body["tool_choice"];
    let chosen = choice["name"].as_str().map(|name| responses_input::flat_name(choice["namespace"].as_str(), name));
    options.tool_choice = request::tool_choice(choice, chosen)?;

    // The tools are not repeated, since every keep-alive has all of this.
    let response = json!({
        "id": generation::new_id("resp_"), "object": "response", "created_at": generation::unix_time(),
        "model": server.name, "status": "in_progress", "output": [], "error": null, "incomplete_details": null,
        "parallel_tool_calls": body["parallel_tool_calls"] != false, "tools": [], "store": false, "usage": null,
        "tool_choice": if choice.is_null() { json!("auto") } else { choice.clone() },
    });
    let writer = ResponseWriter {
        response,
        origins: tools.origins,
        items: Vec::new(),
        open: None,
        sequence_number: 0,
        reasoning_tokens: 0,
    };
    Generation::of_chat(loaded, body, &messages, &options)?.written_by(writer, loaded, body)
}

struct ResponseWriter {
    /// All but the output and the end.
    response: Json,
    origins: BTreeMap<String, Origin>,
    /// Those that are complete.
    items: Vec<Json>,
    open: Option<TextItem>,
    sequence_number: usize,
    /// Counted as the pieces that they gave.
    reasoning_tokens: usize,
}

/// A message or some reasoning, which has one part.
struct TextItem {
    id: String,
    is_reasoning: bool,
    text: String,
}

impl TextItem {
    fn part_type(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(&self) -> Json {
        match self.is_reasoning {
            true => json!({"type": self.part_type(), "text": self.text}),
            false => json!({"type": self.part_type(), "text": self.text, "annotations": [], "logprobs": []}),
        }
    }

    fn item(&self, status: &str, content: Vec<Json>) -> Json {
        match self.is_reasoning {
            true => json!({"type": "reasoning", "id": self.id, "summary": [], "content": content}),
            false => {
                json!({"type": "message", "id": self.id, "status": status, "role": "assistant", "content": content})
            }
        }
    }
}

impl ResponseWriter {
    fn event(&mut self, name: &str, mut fields: Json, events: &mut Events) {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        events.typed(fields);
    }

    fn status_event(&mut self, name: &str, events: &mut Events) {
        self.event(name, json!({"response": self.response}), events);
    }

    /// About the item that is being written.
    fn item_event(&mut self, name: &str, mut fields: Json, events: &mut Events) {
        fields["output_index"] = self.items.len().into();
        self.event(name, fields, events);
    }

    fn part_event(&mut self, name: &str, item: &TextItem, mut fields: Json, events: &mut Events) {
        fields["item_id"] = json!(item.id);
        fields["content_index"] = json!(0);
        self.item_event(name, fields, events);
    }

    fn end_item(&mut self, item: Json, events: &mut Events) {
        self.item_event("output_item.done", json!({"item": item}), events);
        self.items.push(item);
    }

    fn append(&mut self, is_reasoning: bool, piece: &str, events: &mut Events) {
        let mut item = self.open.take_if(|item| item.is_reasoning == is_reasoning).unwrap_or_else(|| {
            self.close("completed", events);
            let id = generation::new_id(if is_reasoning { "rs_" } else { "msg_" });
            let item = TextItem { id, is_reasoning, text: String::new() };
            self.item_event("output_item.added", json!({"item": item.item("in_progress", Vec::new())}), events);
            self.part_event("content_part.added", &item, json!({"part": item.part()}), events);
            item
        });
        self.part_event(&format!("{}.delta", item.part_type()), &item, json!({"delta": piece, "logprobs": []}), events);
        item.text += piece;
        self.open = Some(item);
    }

    fn close(&mut self, status: &str, events: &mut Events) {
        let Some(item) = self.open.take() else { return };
        let name = format!("{}.done", item.part_type());
        self.part_event(&name, &item, json!({"text": item.text, "logprobs": []}), events);
        self.part_event("content_part.done", &item, json!({"part": item.part()}), events);
        self.end_item(item.item(status, vec![item.part()]), events);
    }

    fn call(&mut self, call: ToolCall, events: &mut Events) {
        let origin = self.origins.get(&call.name);
        let name = origin.map_or(&call.name, |origin| &origin.name).clone();
        let arguments = Json::Object(call.arguments);
        let (kind, key, text) = match (origin, arguments[CUSTOM_INPUT].as_str()) {
            (Some(Origin { is_custom: true, .. }), Some(input)) => ("custom_tool_call", "input", input.to_owned()),
            (Some(Origin { is_custom: true, .. }), None) => ("custom_tool_call", "input", arguments.to_string()),
            _ => ("function_call", "arguments", arguments.to_string()),
        };
        let id = generation::new_id("fc_");
        let mut item =
            json!({"type": kind, "id": id, "call_id": call.id, "name": name, key: "", "status": "in_progress"});
        if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_ref()) {
            item["namespace"] = json!(namespace);
        }
        self.item_event("output_item.added", json!({"item": item}), events);
        self.item_event(&format!("{kind}_{key}.delta"), json!({"item_id": id, "delta": text}), events);
        self.item_event(&format!("{kind}_{key}.done"), json!({"item_id": id, "name": name, key: text}), events);
        item[key] = text.into();
        item["status"] = "completed".into();
        self.end_item(item, events);
    }
}

impl Writer for ResponseWriter {
    fn start(&mut self, events: &mut Events) {
        self.status_event("created", events);
        self.status_event("in_progress", events);
    }

    fn part(&mut self, part: ReplyPart, events: &mut Events) {
        match part {
            ReplyPart::Reasoning(piece) => {
                self.reasoning_tokens += 1;
                self.append(true, &piece, events);
            }
            ReplyPart::Text(piece) => self.append(false, &piece, events),
            ReplyPart::ToolCall(call) => {
                self.close("completed", events);
                self.call(call, events);
            }
            _ => {}
        }
    }

    /// A client that times the wait for its next event would not notice a comment.
    fn keep_alive(&mut self, events: &mut Events) {
        self.status_event("in_progress", events);
    }

    fn finish(&mut self, outcome: &Outcome, events: &mut Events) -> Json {
        let status = if outcome.is_cut_short() { "incomplete" } else { "completed" };
        self.close(status, events);
        self.response["status"] = status.into();
        self.response["output"] = std::mem::take(&mut self.items).into();
        if outcome.is_cut_short() {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.response["usage"] = json!({
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.reused_tokens},
            "output_tokens": outcome.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.generated_tokens,
        });
        self.status_event(status, events);
        self.response.take()
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.response["status"] = "failed".into();
        self.response["error"] =
            json!({"code": "server_error", "message": error.body(Shape::OpenAi)["error"]["message"]});
        self.status_event("failed", events);
    }
}
