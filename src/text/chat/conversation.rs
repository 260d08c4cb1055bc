//! Brings a conversation into the shape that a template can show.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value as Json, json};

use super::{
    Message, Tool, ToolCall,
    calls::{self, ID_LETTERS},
    dialect::{Dialect, Ids},
};
use crate::text::{shield::Shield, template::spaced_json};

/// What a template shows by itself.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub tools: bool,
    pub calls: bool,
    pub results: bool,
}

impl Abilities {
    pub const ALL: Self = Self { tools: true, calls: true, results: true };

    /// Finds out by trying. `render` gives no text if the template refuses.
    pub fn probe(dialect: &Dialect, render: impl Fn(Vec<Json>, &[Tool]) -> String) -> Self {
        let schema = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}});
        let tools = [Tool::new("probe_tool", "A tool.", schema)];
        let call = ToolCall::new("a".repeat(ID_LETTERS), "probe_tool", one_argument("key", "probe_value"));
        let result = Message::tool_result(&call.id, "probe_result");
        let messages = [Message::user("Hello"), Message { tool_calls: vec![call], ..Message::assistant("") }, result];
        let whole = render(template_values(&messages, dialect), &tools);
        Self {
            tools: render(template_values(&messages[..1], dialect), &tools).contains("probe_tool"),
            calls: whole.contains("probe_value"),
            results: whole.contains("probe_result"),
        }
    }
}

fn one_argument(key: &str, value: &str) -> Map<String, Json> {
    Map::from_iter([(key.to_owned(), value.into())])
}

pub(super) fn shielded_message(message: &Message, shield: &Shield) -> Message {
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = call.arguments.iter().map(|(key, value)| (shield.hide_word(key), shield.hide_json(value)));
        ToolCall::new(shield.hide(&call.id), shield.hide_word(&call.name), arguments.collect())
    });
    Message {
        role: shield.hide(&message.role),
        content: shield.hide(&message.content),
        reasoning: shield.hide(&message.reasoning),
        tool_calls: calls.collect(),
        tool_call_id: message.tool_call_id.as_deref().map(|id| shield.hide(id)),
    }
}

pub(super) fn shielded_tool(tool: &Tool, shield: &Shield) -> Tool {
    Tool::new(shield.hide_word(&tool.name), shield.hide(&tool.description), shield.hide_json(&tool.parameters))
}

/// The messages are shielded already, so the markers that this adds are read as such.
pub(super) fn adapted(mut messages: Vec<Message>, tools: &[Tool], dialect: &Dialect, can: Abilities) -> Vec<Message> {
    let is_instruction = |message: &Message| ["system", "developer"].contains(&message.role.as_str());
    let leading = messages.iter().take_while(|message| is_instruction(message)).count();
    for (index, message) in messages.iter_mut().enumerate().filter(|(_, message)| is_instruction(message)) {
        // Templates refuse a later one. Moving it to the top would change the prefix that is cached.
        message.role = if index < leading { "system" } else { "user" }.into();
    }
    if !tools.is_empty() && !can.tools {
        messages.insert(leading, Message::system(tool_instructions(tools, dialect)));
    }
    if dialect.has_single_calls {
        messages = with_single_calls(messages);
    }
    for message in &mut messages {
        if !can.calls {
            let calls = message.tool_calls.drain(..).map(|call| calls::write_call(dialect, &call));
            let text = Some(std::mem::take(&mut message.content)).filter(|text| !text.is_empty());
            message.content = Vec::from_iter(text.into_iter().chain(calls)).join("\n");
        }
        // A template that prints any role shows a result too, but its model has never seen that role.
        if message.role == "tool" && (!can.results || !can.calls && dialect.is_hermes()) {
            *message = Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
    }
    // Many templates insist that the roles alternate.
    merged(messages, |earlier, later| earlier == later && ["system", "user"].contains(&later))
}

/// Mistral's templates refuse a user's turn that follows a tool's result.
pub(super) fn with_results_and_turns_joined(messages: Vec<Message>) -> Vec<Message> {
    merged(messages, |earlier, later| earlier == "tool" && later == "user")
}

/// Gemma 2's template refuses any system message, and nearly every client sends one.
pub(super) fn without_system_role(mut messages: Vec<Message>) -> Vec<Message> {
    messages.iter_mut().filter(|message| message.role == "system").for_each(|message| message.role = "user".into());
    merged(messages, |earlier, later| earlier == "user" && later == "user")
}

/// Joins each message to the one before it, if `belongs` says so of their roles.
fn merged(mut messages: Vec<Message>, belongs: impl Fn(&str, &str) -> bool) -> Vec<Message> {
    messages.dedup_by(|later, earlier| {
        let is_joined = belongs(&earlier.role, &later.role);
        if is_joined {
            earlier.content.extend(["\n\n", &later.content]);
        }
        is_joined
    });
    messages
}

fn tool_instructions(tools: &[Tool], dialect: &Dialect) -> String {
    let list = String::from_iter(tools.iter().map(|tool| spaced_json(&json!(tool)) + "\n"));
    let example = calls::write_call(dialect, &ToolCall::new("", "tool_name", one_argument("parameter", "value")));
    format!("You can call these tools:\n{list}\nTo call one, write this, and then wait for its result:\n{example}")
}

/// Gives each call a turn of its own, with its result after it.
fn with_single_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut single = Vec::new();
    let mut rest = messages.into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            single.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next.role == "tool")));
        for call in std::mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| result.tool_call_id.as_ref() == Some(&call.id));
            single.push(Message { tool_calls: vec![call], ..std::mem::replace(&mut message, Message::assistant("")) });
            single.extend(result.map(|index| results.remove(index)));
        }
        single.extend(results);
    }
    single
}

/// The messages with the keys that `transformers` documents, and the other names that templates have for them.
pub(super) fn template_values(messages: &[Message], dialect: &Dialect) -> Vec<Json> {
    let mut numbers = 0..;
    // Each with the id that the template is shown.
    let mut last_calls: Vec<(&ToolCall, String)> = Vec::new();
    let mut values = Vec::new();
    for message in messages {
        let mut value = json!({"role": message.role, "content": message.content});
        if !message.reasoning.is_empty() {
            value["reasoning_content"] = json!(message.reasoning);
            value["reasoning"] = json!(message.reasoning);
            // Harmony's template refuses a call that has both this and text.
            if dialect.channels.is_none() || message.tool_calls.is_empty() || message.content.is_empty() {
                value["thinking"] = json!(message.reasoning);
            }
        }
        if !message.tool_calls.is_empty() {
            let numbered = message.tool_calls.iter().zip(&mut numbers);
            last_calls = numbered.map(|(call, number)| (call, shown_id(call, number, dialect.ids))).collect();
            value["tool_calls"] = Json::from_iter(last_calls.iter().map(|(call, id)| {
                let function = json!({"name": call.name, "arguments": call.arguments});
                json!({"id": id, "type": "function", "function": function})
            }));
        }
        if let Some(call_id) = &message.tool_call_id {
            match last_calls.iter().find(|(call, _)| call.id == *call_id) {
                Some((call, id)) => {
                    value["tool_call_id"] = json!(id);
                    value["name"] = json!(call.name);
                }
                None if dialect.ids == Ids::Short => value["tool_call_id"] = json!(short_id(call_id)),
                None => value["tool_call_id"] = json!(call_id),
            }
        }
        values.push(value);
    }
    values
}

fn shown_id(call: &ToolCall, number: usize, ids: Ids) -> String {
    match ids {
        Ids::Any => call.id.clone(),
        Ids::Short => short_id(&call.id),
        Ids::Numbered => format!("functions.{}:{number}", call.name),
    }
}

/// The same id always gives the same short one.
fn short_id(id: &str) -> String {
    if id.len() == ID_LETTERS && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    calls::random_id(&mut fastrand::Rng::with_seed(hasher.finish()))
}
