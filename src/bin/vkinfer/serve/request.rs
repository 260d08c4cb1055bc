//! The fields that the protocols have in common. Unknown ones are ignored, and null counts as absent.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value as Json, json};
use vkinfer::{ChatOptions, Constraint, GenerateOptions, Message, ToolCall, ToolChoice};

use super::{
    Loaded, Server,
    error::{ApiError, Result},
};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_LOGPROBS: usize = 20;

/// An error names the field.
pub fn fields<T: DeserializeOwned>(value: &Json) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        // The message quotes the value, which may be a whole prompt.
        let problem = error.to_string();
        ApiError::invalid(match problem.rsplit_once(", expected") {
            Some((_, expected)) if problem.len() > 300 => format!("{}: expected{expected}", error.path()),
            _ => problem,
        })
    })
}

/// Refuses a field whose value asks for something, unless it is one of those that ask for nothing.
pub fn refuse(body: &Json, field: &str, neutral: &[Json]) -> Result<()> {
    let is_neutral = body[field].is_null() || neutral.contains(&body[field]);
    if is_neutral { Ok(()) } else { Err(ApiError::unsupported(&format!("this value of {field}"))) }
}

pub fn kind(item: &Json) -> &str {
    item["type"].as_str().unwrap_or_default()
}

/// A string, or a list of parts that are all text.
pub fn text(content: &Json) -> Result<String> {
    match content {
        Json::Null => Ok(String::new()),
        Json::String(text) => Ok(text.clone()),
        Json::Array(parts) => Ok(parts.iter().map(part_text).collect::<Result<Vec<_>>>()?.join("\n")),
        _ => Err(ApiError::invalid("content must be a string, or a list of parts")),
    }
}

pub fn part_text(part: &Json) -> Result<&str> {
    match kind(part) {
        "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" | "refusal" => {
            let text = part.as_str().or(part["text"].as_str()).or(part["refusal"].as_str());
            text.ok_or_else(|| ApiError::invalid("a part of some content has no text"))
        }
        other => {
            Err(ApiError::invalid(format!("content of type {other:?} is not supported: this server takes only text")))
        }
    }
}

/// Templates put a role between markers, so it cannot be just any text.
pub fn role(name: &str) -> Result<&str> {
    let is_known = ["system", "developer", "user", "assistant", "tool"].contains(&name);
    let unknown = || ApiError::invalid("a message's role must be system, developer, user, assistant or tool");
    is_known.then_some(name).ok_or_else(unknown)
}

/// An earlier call, whose arguments OpenAI's protocols have as JSON in a string.
pub fn earlier_call(id: &str, name: &str, arguments: &Json) -> Result<ToolCall> {
    let parsed = match arguments {
        Json::Null => Some(Map::new()),
        Json::String(text) if text.trim().is_empty() => Some(Map::new()),
        Json::String(text) => serde_json::from_str(text).ok(),
        other => other.as_object().cloned(),
    };
    let malformed = || ApiError::invalid(format!("the arguments of the call {id:?} must be a JSON object"));
    Ok(ToolCall::new(id, name, parsed.ok_or_else(malformed)?))
}

pub fn logprobs(count: Option<usize>) -> Result<Option<usize>> {
    match count {
        Some(count) if count > MAX_LOGPROBS => {
            Err(ApiError::invalid(format!("at most {MAX_LOGPROBS} log-probabilities are given for a token")))
        }
        _ => Ok(count),
    }
}

/// OpenAI's and Anthropic's fields, and those that llama-server and vLLM add.
#[derive(Deserialize)]
struct Sampling {
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    max_output_tokens: Option<i64>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    repeat_last_n: Option<i64>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<i128>,
    stop: Option<Stops>,
    stop_sequences: Option<Stops>,
    ignore_eos: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

pub fn generate_options(loaded: &Loaded, body: &Json) -> Result<GenerateOptions> {
    let given: Sampling = fields(body)?;
    let mut options = loaded.defaults.clone();
    // A negative count is llama-server's way to ask for no limit.
    let unlimited = |count: i64| usize::try_from(count).unwrap_or(usize::MAX);
    let limit = given.max_completion_tokens.or(given.max_output_tokens).or(given.max_tokens);
    options.max_tokens = limit.map(unlimited).into_iter().chain(options.max_tokens).min();
    options.ignore_end = given.ignore_eos.unwrap_or(options.ignore_end);
    options.stop = match given.stop.or(given.stop_sequences) {
        None => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
    };
    options.stop.retain(|stop| !stop.is_empty());
    if options.stop.len() > MAX_STOP_STRINGS || options.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let problem = format!("there may be at most {MAX_STOP_STRINGS} stop strings, of {MAX_STOP_BYTES} bytes each");
        return Err(ApiError::invalid(problem));
    }

    let sampling = &mut options.sampling;
    sampling.temperature = given.temperature.unwrap_or(sampling.temperature);
    sampling.top_k = given.top_k.map_or(sampling.top_k, unlimited);
    sampling.top_p = given.top_p.unwrap_or(sampling.top_p);
    sampling.min_p = given.min_p.unwrap_or(sampling.min_p);
    sampling.presence_penalty = given.presence_penalty.unwrap_or(sampling.presence_penalty);
    sampling.frequency_penalty = given.frequency_penalty.unwrap_or(sampling.frequency_penalty);
    sampling.repeat_penalty = given.repeat_penalty.or(given.repetition_penalty).unwrap_or(sampling.repeat_penalty);
    sampling.penalty_window = given.repeat_last_n.map_or(sampling.penalty_window, unlimited);
    sampling.seed = given.seed.map_or(sampling.seed, |seed| (seed != -1).then_some(seed as u64));
    // OpenAI's lowest bias is a ban, which has to hold against any logit.
    let ban = |bias: f32| if bias <= -100.0 { f32::NEG_INFINITY } else { bias };
    sampling.logit_bias.extend(given.logit_bias.into_iter().flatten().map(|(token, bias)| (token, ban(bias))));
    Ok(options)
}

#[derive(Deserialize)]
struct Extensions {
    json_schema: Option<Json>,
    regex: Option<String>,
    grammar: Option<String>,
    chat_template_kwargs: Option<Map<String, Json>>,
}

/// `format` is the protocol's own object with a `type`, or null.
pub fn constraint(body: &Json, format: &Json) -> Result<Option<Constraint>> {
    let Extensions { json_schema, regex, grammar, .. } = fields(body)?;
    let schema = format["json_schema"].get("schema").or(format.get("schema")).cloned();
    let of_format = match kind(format) {
        "" if format.is_null() => None,
        "text" => None,
        "json_object" => Some(schema.unwrap_or_else(|| json!({"type": "object"}))),
        "json_schema" => Some(schema.ok_or_else(|| ApiError::invalid("the format json_schema needs a schema"))?),
        _ => return Err(ApiError::invalid("a format's type must be text, json_object or json_schema")),
    };
    let schemas = of_format.into_iter().chain(json_schema).map(Constraint::JsonSchema);
    let grammar = grammar.filter(|source| !source.is_empty());
    let mut constraints = schemas.chain(regex.map(Constraint::Regex)).chain(grammar.map(Constraint::Lark));
    match (constraints.next(), constraints.next()) {
        (constraint, None) => Ok(constraint),
        _ => Err(ApiError::invalid("a request may have only one format, schema, regular expression or grammar")),
    }
}

/// The server's defaults, with the request's format, variables and effort of reasoning.
pub fn chat_options(server: &Server, body: &Json, format: &Json, effort: &Json) -> Result<ChatOptions> {
    let Extensions { chat_template_kwargs, .. } = fields(body)?;
    let mut options = server.chat.clone();
    options.constraint = constraint(body, format)?;
    if let Some(effort) = effort.as_str() {
        options.thinking = Some(effort != "none");
        // The templates that read this know three levels.
        let level = match effort {
            "none" | "minimal" | "low" => "low",
            "medium" => "medium",
            _ => "high",
        };
        options.variables.insert("reasoning_effort".into(), level.into());
    }
    let variables = chat_template_kwargs.unwrap_or_default();
    options.thinking = variables.get("enable_thinking").and_then(Json::as_bool).or(options.thinking);
    options.variables.extend(variables);
    Ok(options)
}

/// As OpenAI's protocols have it: a word, or an object that has the tool's `name`.
pub fn tool_choice(choice: &Json, name: Option<String>) -> Result<ToolChoice> {
    match (choice.as_str(), name) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (None, Some(name)) => Ok(ToolChoice::Named(name)),
        _ => Err(ApiError::invalid("tool_choice must be auto, none, required, or a function by its name")),
    }
}

/// A conversation that ends with the assistant's text asks for that text to be continued.
pub fn take_prefill(messages: &mut Vec<Message>) -> String {
    let last = messages.pop_if(|message| message.role == "assistant" && message.tool_calls.is_empty());
    last.map(|message| message.content).unwrap_or_default()
}

/// One text or one list of token ids, or a list of either.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum Inputs {
    One(Input),
    Many(Vec<Input>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Inputs {
    pub fn into_list(self) -> Vec<Input> {
        match self {
            Self::One(input) => vec![input],
            Self::Many(inputs) => inputs,
        }
    }
}
