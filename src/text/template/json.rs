//! Writes JSON as Python's `json.dumps` does, which is what models have seen in training.

use minijinja::{Error, Value, value::Kwargs};
use serde_json::Value as Json;

use super::budget::{refuse, within};

/// Neither an indent nor a separator is wider.
const WIDEST_GAP: usize = 16;

struct Style {
    indent: Option<usize>,
    after_item: String,
    after_key: String,
}

/// The `tojson` of `transformers`. Jinja's own would escape HTML, and leave out the spaces.
pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut style = Style::new(options.get::<Option<usize>>("indent")?.map(|indent| indent.min(WIDEST_GAP)));
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [style.after_item, style.after_key] =
            separators.try_into().map_err(|_| refuse("tojson takes two separators"))?;
        within(style.after_item.len().max(style.after_key.len()), WIDEST_GAP, "bytes in a separator")?;
    }
    let is_set = |name: &str| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let mut json = serde_json::to_value(value).map_err(refuse)?;
    if is_set("sort_keys")? {
        json.sort_all_objects();
    }
    let mut text = String::new();
    style.write(&json, 0, &mut text);
    Ok(if is_set("ensure_ascii")? { in_ascii(&text) } else { text })
}

/// On one line, with a space after each comma and colon.
pub(in crate::text) fn spaced_json(value: &Json) -> String {
    let mut text = String::new();
    Style::new(None).write(value, 0, &mut text);
    text
}

impl Style {
    fn new(indent: Option<usize>) -> Self {
        Self { indent, after_item: if indent.is_some() { "," } else { ", " }.into(), after_key: ": ".into() }
    }

    fn write(&self, value: &Json, depth: usize, text: &mut String) {
        let ([open, close], members): (_, Vec<(Option<&str>, &Json)>) = match value {
            Json::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Json::Object(entries) if !entries.is_empty() => {
                (['{', '}'], entries.iter().map(|(key, item)| (Some(key.as_str()), item)).collect())
            }
            _ => return text.push_str(&value.to_string()),
        };
        text.push(open);
        for (index, (key, item)) in members.into_iter().enumerate() {
            if index > 0 {
                text.push_str(&self.after_item);
            }
            self.break_line(depth + 1, text);
            if let Some(key) = key {
                text.extend([Json::from(key).to_string().as_str(), &self.after_key]);
            }
            self.write(item, depth + 1, text);
        }
        self.break_line(depth, text);
        text.push(close);
    }

    fn break_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = self.indent {
            text.push('\n');
            text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

/// Only strings have other letters, so the whole text can be escaped at once.
fn in_ascii(json: &str) -> String {
    let mut text = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => text.push(byte.into()),
            None => text += &format!("\\u{unit:04x}"),
        }
    }
    text
}
