//! Reads tool calls in a dialect, and writes them.

use serde_json::{Map, Value as Json, json};

use super::{
    Tool, ToolCall,
    cursor::{Cursor, Halt, Parsed, is_name_letter},
    dialect::{Arguments, Body, CALL_ID, Dialect, GEMMA_QUOTE, Ids, Named, Tags},
    schema::Types,
};
use crate::text::template::spaced_json;

/// The length that Mistral's templates insist on.
pub(super) const ID_LETTERS: usize = 9;

pub(super) fn random_id(random: &mut fastrand::Rng) -> String {
    (0..ID_LETTERS).map(|_| random.alphanumeric()).collect()
}

pub(super) struct CallReader<'a> {
    pub dialect: &'a Dialect,
    pub tools: &'a [Tool],
}

impl CallReader<'_> {
    /// The calls between the dialect's two markers. `recipient` is the name in a channel's header.
    pub fn section(&self, cursor: &mut Cursor<'_>, recipient: &str) -> Parsed<Vec<ToolCall>> {
        let dialect = self.dialect;
        if !cursor.eat(dialect.open)? && !dialect.is_bare {
            return Err(Halt::Invalid);
        }
        let mut calls = Vec::new();
        loop {
            match dialect.body {
                Body::Object { .. } | Body::List => calls.extend(self.objects(cursor)?),
                Body::Python => calls.extend(self.python_calls(cursor)?),
                Body::Named(named) => calls.push(self.named_call(cursor, named)?),
                Body::Arguments => calls.push(self.call(recipient, cursor.object()?)),
            }
            // A model may end its turn without the last marker.
            if cursor.eat(dialect.close)? || cursor.rest.trim().is_empty() {
                return if calls.is_empty() { Err(Halt::Invalid) } else { Ok(calls) };
            }
        }
    }

    pub fn knows(&self, call: &ToolCall) -> bool {
        self.tools.iter().any(|tool| tool.name == call.name)
    }

    fn types(&self, name: &str, key: &str) -> Types<'_> {
        let root = self.tools.iter().find(|tool| tool.name == name).map_or(&Json::Null, |tool| &tool.parameters);
        Types::of(&root["properties"][key], root)
    }

    fn call(&self, name: &str, mut arguments: Map<String, Json>) -> ToolCall {
        for (key, value) in &mut arguments {
            *value = self.types(name, key).mend(value.take());
        }
        ToolCall::new(random_id(&mut fastrand::Rng::new()), name, arguments)
    }

    /// One object, or a list of them.
    fn objects(&self, cursor: &mut Cursor<'_>) -> Parsed<Vec<ToolCall>> {
        if cursor.eat("[")? { cursor.items("]", |cursor| self.object(cursor)) } else { Ok(vec![self.object(cursor)?]) }
    }

    fn object(&self, cursor: &mut Cursor<'_>) -> Parsed<ToolCall> {
        let mut object = cursor.object()?;
        let arguments = match object.remove("arguments").or_else(|| object.remove("parameters")) {
            None | Some(Json::Null) => Map::new(),
            Some(Json::Object(arguments)) => arguments,
            // As OpenAI's protocol has them, which models have read.
            Some(Json::String(text)) => Cursor { rest: &text, is_final: true }.object()?,
            Some(_) => return Err(Halt::Invalid),
        };
        Ok(self.call(object.get("name").and_then(Json::as_str).ok_or(Halt::Invalid)?, arguments))
    }

    fn python_calls(&self, cursor: &mut Cursor<'_>) -> Parsed<Vec<ToolCall>> {
        cursor.expect("[")?;
        cursor.items("]", |cursor| {
            let name = cursor.word(is_name_letter)?;
            cursor.expect("(")?;
            let arguments = cursor.items(")", |cursor| {
                let key = cursor.word(|letter| !"=,()\n".contains(letter))?.trim_end();
                cursor.expect("=")?;
                Ok((key.to_owned(), cursor.value()?))
            })?;
            Ok(self.call(name, Map::from_iter(arguments)))
        })
    }

    fn named_call(&self, cursor: &mut Cursor<'_>, named: Named) -> Parsed<ToolCall> {
        cursor.expect(named.open)?;
        let word = cursor.word(is_name_letter)?;
        let name = match word.rsplit_once(':') {
            Some((name, number)) if self.dialect.ids == Ids::Numbered && number.parse::<usize>().is_ok() => name,
            _ => word,
        };
        if cursor.eat(CALL_ID)? {
            cursor.word(is_name_letter)?;
        }
        cursor.expect(named.after_name)?;
        let arguments = match named.arguments {
            Arguments::Json | Arguments::Gemma => cursor.object()?,
            Arguments::Tags(tags) => {
                let end = if named.close.is_empty() { self.dialect.close } else { named.close };
                self.tagged_arguments(cursor, name, tags, end)?
            }
        };
        cursor.expect(named.close)?;
        Ok(self.call(name, arguments))
    }

    /// `end` is the marker after the last argument.
    fn tagged_arguments(
        &self,
        cursor: &mut Cursor<'_>,
        name: &str,
        tags: Tags,
        end: &str,
    ) -> Parsed<Map<String, Json>> {
        let mut arguments = Map::new();
        while cursor.eat(tags.open)? {
            let key = cursor.word(|letter| letter != '\n' && !tags.after_key.starts_with(letter))?.trim_end();
            let is_string = cursor.eat(tags.after_key)?;
            if !is_string {
                cursor.expect(tags.before_json.ok_or(Halt::Invalid)?)?;
            }
            let types = self.types(name, key);
            let may_be_string = if tags.before_json.is_some() { is_string } else { types.has("string") };
            if !may_be_string {
                // The strings inside it may have any tag.
                let mut after = *cursor;
                match after.value().and_then(|value| after.expect(tags.close).map(|()| value)) {
                    Ok(value) if !value.is_string() => {
                        arguments.insert(key.to_owned(), value);
                        *cursor = after;
                        continue;
                    }
                    Err(Halt::Incomplete) => return Err(Halt::Incomplete),
                    Ok(_) | Err(Halt::Invalid) => {}
                }
            }
            let text = tagged_value(cursor, tags, end)?;
            let value = if tags.before_json.is_some() { text.into() } else { types.read(text) };
            arguments.insert(key.to_owned(), value);
        }
        // Otherwise it was cut short, and more may have been meant.
        if cursor.sees(end)? { Ok(arguments) } else { Err(Halt::Invalid) }
    }
}

/// A string may quote its own closing tag, so the one that counts has another argument, or the end, after it.
fn tagged_value<'a>(cursor: &mut Cursor<'a>, tags: Tags, end: &str) -> Parsed<&'a str> {
    let close = tags.close.trim();
    let start = cursor.rest;
    loop {
        cursor.until(close)?;
        if cursor.sees(tags.open)? || cursor.sees(end)? {
            break;
        }
    }
    let text = &start[..start.len() - cursor.rest.len() - close.len()];
    let text = text.strip_prefix('\n').filter(|_| tags.after_key.ends_with('\n')).unwrap_or(text);
    Ok(text.strip_suffix('\n').filter(|_| tags.close.starts_with('\n')).unwrap_or(text))
}

/// A call as a model would write it, for a template that cannot show one.
pub(super) fn write_call(dialect: &Dialect, call: &ToolCall) -> String {
    let ToolCall { name, arguments, .. } = call;
    let body = match dialect.body {
        Body::Object { key } => spaced_json(&json!({"name": name, key: arguments})),
        Body::List => spaced_json(&json!([{"name": name, "arguments": arguments}])),
        Body::Arguments => spaced_json(&json!(arguments)),
        Body::Python => {
            let arguments = arguments.iter().map(|(key, value)| format!("{key}={}", spaced_json(value)));
            format!("[{name}({})]", Vec::from_iter(arguments).join(", "))
        }
        Body::Named(Named { open, after_name, arguments: style, close }) => {
            let arguments = match style {
                Arguments::Json => spaced_json(&json!(arguments)),
                Arguments::Gemma => gemma_value(&json!(arguments)),
                Arguments::Tags(tags) => arguments.iter().map(|(key, value)| tagged(tags, key, value)).collect(),
            };
            let number = if dialect.ids == Ids::Numbered { ":0" } else { "" };
            format!("{open}{name}{number}{after_name}{arguments}{close}")
        }
    };
    format!("{}{body}{}", dialect.usual_open(), dialect.close)
}

pub(super) fn gemma_value(value: &Json) -> String {
    match value {
        Json::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Json::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(gemma_value)).join(",")),
        Json::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{key}:{}", gemma_value(value)));
            format!("{{{}}}", Vec::from_iter(entries).join(","))
        }
        Json::Null | Json::Bool(_) | Json::Number(_) => value.to_string(),
    }
}

pub(super) fn tagged(tags: Tags, key: &str, value: &Json) -> String {
    let Tags { open, after_key, before_json, close } = tags;
    match value {
        Json::String(text) => format!("{open}{key}{after_key}{text}{close}"),
        _ => format!("{open}{key}{}{}{close}", before_json.unwrap_or(after_key), spaced_json(value)),
    }
}
