//! The flags that choose how a conversation is rendered, and the form of its replies.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use vkinfer::{ChatOptions, ChatTemplate, Constraint, Tool};

use crate::{input, model_name::ModelName};

#[derive(clap::Args)]
pub struct TemplateArgs {
    /// A Jinja template, in place of the model's own
    #[arg(long, value_name = "FILE", help_heading = "Chat template")]
    chat_template_file: Option<PathBuf>,
    /// Variables for the template, such as {"reasoning_effort": "low"}
    #[arg(long, value_name = "JSON", value_parser = json::<Map<String, Json>>, help_heading = "Chat template")]
    chat_template_kwargs: Option<Map<String, Json>>,
    /// Whether a model that can do both reasons before it answers
    #[arg(long, value_name = "WHEN", default_value = "auto", help_heading = "Chat template")]
    reasoning: ReasoningName,
}

#[derive(Clone, Copy, ValueEnum)]
enum ReasoningName {
    Auto,
    On,
    Off,
}

impl TemplateArgs {
    pub fn options(&self, model: &ModelName) -> Result<ChatOptions> {
        let mut options = ChatOptions::default();
        if let Some(path) = &self.chat_template_file {
            let template = ChatTemplate::new(&input::read_text("--chat-template-file", path, model)?);
            options.template = Some(template.map_err(|error| anyhow!("{}: {error}", path.display()))?);
        }
        options.variables = self.chat_template_kwargs.clone().unwrap_or_default();
        options.thinking = match self.reasoning {
            ReasoningName::Auto => None,
            ReasoningName::On => Some(true),
            ReasoningName::Off => Some(false),
        };
        Ok(options)
    }
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct ConstraintArgs {
    /// Make the answer JSON that is valid by this schema; {} is any JSON
    #[arg(short, long, value_name = "JSON", value_parser = json::<Json>, help_heading = "Form of the answer")]
    json_schema: Option<Json>,
    /// Read the schema from this file
    #[arg(long, value_name = "FILE", help_heading = "Form of the answer")]
    json_schema_file: Option<PathBuf>,
    /// Make the whole answer match this regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true, help_heading = "Form of the answer")]
    regex: Option<String>,
    /// Make the answer follow the grammar in this file, in llguidance's variant of Lark
    #[arg(long, value_name = "FILE", help_heading = "Form of the answer")]
    lark_file: Option<PathBuf>,
}

impl ConstraintArgs {
    pub fn constraint(&self, model: &ModelName) -> Result<Option<Constraint>> {
        if let Some(path) = &self.json_schema_file {
            return Ok(Some(Constraint::JsonSchema(read_json("--json-schema-file", path, model)?)));
        }
        if let Some(path) = &self.lark_file {
            return Ok(Some(Constraint::Lark(input::read_text("--lark-file", path, model)?)));
        }
        Ok(self.json_schema.clone().map(Constraint::JsonSchema).or(self.regex.clone().map(Constraint::Regex)))
    }
}

/// A function, as OpenAI's protocols describe it.
#[derive(serde::Deserialize)]
pub struct Function {
    pub name: String,
    pub description: Option<String>,
    #[serde(alias = "input_schema")]
    pub parameters: Option<Json>,
}

impl From<Function> for Tool {
    fn from(function: Function) -> Self {
        let parameters = function.parameters.unwrap_or_else(|| serde_json::json!({"type": "object", "properties": {}}));
        Self::new(function.name, function.description.unwrap_or_default(), parameters)
    }
}

/// A list of functions, each alone or under the key `function`.
pub fn read_tools(path: &Path, model: &ModelName) -> Result<Vec<Tool>> {
    let entries: Vec<Json> = read_json("--tools", path, model)?;
    let tools = entries.iter().map(|entry| {
        let function: Function = serde::Deserialize::deserialize(entry.get("function").unwrap_or(entry))
            .map_err(|error| anyhow!("--tools {}: {error}; give a name and parameters for each", path.display()))?;
        Ok(function.into())
    });
    tools.collect()
}

fn json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

fn read_json<T: DeserializeOwned>(flag: &str, path: &Path, model: &ModelName) -> Result<T> {
    json(&input::read_text(flag, path, model)?).map_err(|error| anyhow!("{flag} {}: {error}", path.display()))
}
