//! Renders a conversation with the model's Jinja template.

use minijinja::{Environment, Error, Value, context, value::Kwargs};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::budget::{self, refuse};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A turn of any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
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
}

pub(super) struct ChatTemplate {
    pub source: String,
    pub bos_token: String,
    pub eos_token: String,
}

impl ChatTemplate {
    /// With the settings, functions and variables that `transformers` gives its templates.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.add_filter("tojson", to_json);
        // MiniJinja takes none for an empty list, and Python does not.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |reason: String| Err::<(), _>(refuse(reason)));
        jinja.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(refuse)
        });
        let Self { source, bos_token, eos_token } = self;
        let variables =
            context! { messages, bos_token, eos_token, add_generation_prompt => true, tools => (), documents => () };
        // Jinja reads any line ending as a newline.
        budget::render(jinja, &source.replace("\r\n", "\n"), variables)
    }
}

/// As Python's `json.dumps` writes it. Jinja's own filter would escape HTML and leave out the spaces.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    const WIDEST_INDENT: usize = 16;
    let indent: Option<usize> = options.get("indent")?;
    let (mut json, spaces) = (Vec::new(), " ".repeat(indent.unwrap_or(0).min(WIDEST_INDENT)));
    let formatter = PrettyFormatter::with_indent(spaces.as_bytes());
    value.serialize(&mut Serializer::with_formatter(&mut json, formatter)).map_err(refuse)?;
    let json = String::from_utf8(json).map_err(refuse)?;
    // Within a JSON string a newline is escaped, so these are all between values.
    Ok(if indent.is_some() { json } else { json.replace(",\n", ", ").replace('\n', "") })
}
