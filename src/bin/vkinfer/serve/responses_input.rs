//! The items and the tools of a request to `/v1/responses`.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use vkinfer::{Message, Tool};

use super::{
    error::{ApiError, Result},
    request::{self, kind},
};
use crate::conversation::Function;

/// A custom tool takes free text. Models know only functions, so it is given this one parameter.
pub const CUSTOM_INPUT: &str = "input";

/// How the client knows a tool.
pub struct Origin {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    pub list: Vec<Tool>,
    /// By the name that the model sees.
    pub origins: BTreeMap<String, Origin>,
}

impl Tools {
    /// Codex gives some models their tools as items of the input.
    pub fn of_request(body: &Json) -> Result<Self> {
        let mut tools = Self::default();
        tools.add(&body["tools"], None)?;
        for item in body["input"].as_array().into_iter().flatten().filter(|item| kind(item) == "additional_tools") {
            tools.add(&item["tools"], None)?;
        }
        Ok(tools)
    }

    fn add(&mut self, tools: &Json, namespace: Option<&str>) -> Result<()> {
        for tool in request::fields::<Option<Vec<Json>>>(tools)?.iter().flatten() {
            // The other types are tools that OpenAI's own servers run, such as their web search.
            if !["function", "custom", "namespace"].contains(&kind(tool)) {
                continue;
            }
            let mut function: Function = request::fields(tool)?;
            if kind(tool) == "namespace" {
                self.add(&tool["tools"], Some(&function.name))?;
                continue;
            }
            let is_custom = kind(tool) == "custom";
            if is_custom {
                let description = match tool["format"]["definition"].as_str() {
                    Some(grammar) => format!("Plain text, in this grammar:\n{grammar}"),
                    None => "Plain text.".to_owned(),
                };
                let properties = json!({CUSTOM_INPUT: {"type": "string", "description": description}});
                function.parameters =
                    Some(json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}));
            }
            let origin = Origin { namespace: namespace.map(str::to_owned), name: function.name.clone(), is_custom };
            function.name = flat_name(namespace, &function.name);
            self.origins.insert(function.name.clone(), origin);
            // A tool that is declared again replaces the earlier one.
            self.list.retain(|earlier| earlier.name != function.name);
            self.list.push(function.into());
        }
        Ok(())
    }
}

/// Models know no namespaces. Some of Codex's end with the two underscores already.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches("__")))
}

pub fn messages(body: &Json) -> Result<Vec<Message>> {
    let instructions = request::text(&body["instructions"])?;
    let mut messages = Vec::from_iter((!instructions.is_empty()).then(|| Message::system(instructions)));
    match &body["input"] {
        Json::String(text) => messages.push(Message::user(text)),
        Json::Array(items) => items.iter().try_for_each(|item| add_item(item, &mut messages))?,
        _ => return Err(ApiError::invalid("input must be a string, or a list of items")),
    }
    Ok(messages)
}

fn add_item(item: &Json, messages: &mut Vec<Message>) -> Result<()> {
    let field =
        |name: &str| item[name].as_str().ok_or_else(|| ApiError::invalid(format!("an item of the input needs {name}")));
    match kind(item) {
        "" | "message" if item["role"] == "assistant" => reply(messages).content += &request::text(&item["content"])?,
        "" | "message" => messages.push(Message::new(request::role(field("role")?)?, request::text(&item["content"])?)),
        "reasoning" => {
            let has_content = item["content"].as_array().is_some_and(|parts| !parts.is_empty());
            reply(messages).reasoning += &request::text(&item[if has_content { "content" } else { "summary" }])?;
        }
        call @ ("function_call" | "custom_tool_call") => {
            let name = flat_name(item["namespace"].as_str(), field("name")?);
            let arguments = match call {
                "function_call" => item["arguments"].clone(),
                _ => json!({CUSTOM_INPUT: field("input")?}),
            };
            let call = request::earlier_call(field("call_id")?, &name, &arguments)?;
            reply(messages).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(Message::tool_result(field("call_id")?, request::text(&item["output"])?));
        }
        "additional_tools" => {}
        other => return Err(ApiError::unsupported(&format!("an item of type {other:?}"))),
    }
    Ok(())
}

/// A reply's reasoning, text and calls are items of their own, but one message.
fn reply(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != "assistant") {
        messages.push(Message::assistant(""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}
