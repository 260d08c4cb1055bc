//! What a tool's schema says about the types of its arguments.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::cursor::Cursor;

/// References may form a loop, and may fan out.
const MAX_SUBSCHEMAS: usize = 256;

/// The types that a schema admits, by their names in JSON Schema. Empty if it does not say.
pub(super) struct Types<'a>(BTreeSet<&'a str>);

impl<'a> Types<'a> {
    /// `root` is where references are looked up.
    pub fn of(schema: &'a Json, root: &'a Json) -> Self {
        let mut names = BTreeSet::new();
        let mut unvisited = vec![schema];
        for _ in 0..MAX_SUBSCHEMAS {
            let Some(schema) = unvisited.pop() else { break };
            let list = |key: &str| schema[key].as_array().into_iter().flatten();
            names.extend(list("type").chain([&schema["type"]]).filter_map(Json::as_str));
            names.extend(list("enum").chain(schema.get("const")).map(|value| type_name(value)));
            unvisited.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")).chain(referent(schema, root)));
        }
        Self(names)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    /// The value of a text in a dialect that writes strings without quotes.
    pub fn read(&self, text: &str) -> Json {
        let value = whole_value(text).filter(|value| match type_name(value) {
            "string" => false,
            _ if self.0.is_empty() => true,
            "number" => self.has("number") || self.has("integer"),
            name => self.has(name) || !self.has("string"),
        });
        value.unwrap_or_else(|| text.into())
    }

    /// Mends a value that has quotes where its schema wants none, or none where it wants them.
    pub fn mend(&self, value: Json) -> Json {
        let only_strings = self.has("string") && self.0.iter().all(|&name| name == "string" || name == "null");
        match &value {
            Json::String(text) if !self.0.is_empty() && !self.has("string") => self.read(text),
            Json::Number(_) | Json::Bool(_) if only_strings => value.to_string().into(),
            _ => value,
        }
    }
}

/// What a schema's `$ref` points to.
pub(super) fn referent<'a>(schema: &Json, root: &'a Json) -> Option<&'a Json> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

fn whole_value(text: &str) -> Option<Json> {
    // A number or a word needs something after it.
    let padded = format!("{text},");
    let mut cursor = Cursor { rest: &padded, is_final: true };
    cursor.value().ok().filter(|_| cursor.rest.trim_start() == ",")
}

fn type_name(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}
