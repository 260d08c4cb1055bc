//! Renders a conversation with the model's Jinja template.

use minijinja::{Environment, Error, ErrorKind, context};
use serde::Serialize;

/// Instructions that a template may run: far more than any real one needs, and about a second.
const FUEL: u64 = 20_000_000;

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
    source: String,
    bos_token: String,
    eos_token: String,
}

impl ChatTemplate {
    pub fn new(source: String, bos_token: String, eos_token: String) -> Self {
        Self { source, bos_token, eos_token }
    }

    /// With the settings and functions that `transformers` gives its templates.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let refuse = |reason: String| Error::new(ErrorKind::InvalidOperation, reason);
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", move |reason: String| Err::<(), _>(refuse(reason)));
        jinja.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| refuse(error.to_string()))
        });
        let Self { source, bos_token, eos_token } = self;
        jinja.render_str(source, context! { messages, bos_token, eos_token, add_generation_prompt => true })
    }
}
