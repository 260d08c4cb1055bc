//! What a conversation is made of.

use serde::Serialize;
use serde_json::{Map, Value as Json};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: String,
    /// What they say.
    pub content: String,
    /// What the model thought before this reply. The template decides whether it is shown again.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// The tools that this reply calls.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// In a tool's result, the call that it answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A turn of any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// The user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier reply of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of the call with this id.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new("tool", content) }
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tool {
    /// Of letters, digits and `_-.:/`.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON schema of the object that holds its arguments.
    pub parameters: Json,
}

impl Tool {
    /// A tool with these fields.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Json) -> Self {
        Self { name: name.into(), description: description.into(), parameters }
    }
}

/// The model's wish that a tool be run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Joins the call to its result.
    pub id: String,
    /// The tool's. A model may invent one, unless a [`ToolChoice`] enforces a call.
    pub name: String,
    /// By parameter.
    pub arguments: Map<String, Json>,
}

impl ToolCall {
    /// A call with these fields.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Map<String, Json>) -> Self {
        Self { id: id.into(), name: name.into(), arguments }
    }
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is shown the tools, but nothing that it writes is taken for a call.
    None,
    /// A grammar makes it call at least one.
    Required,
    /// A grammar makes it call this one, once.
    Named(String),
}
