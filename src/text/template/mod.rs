//! Jinja templates, compiled once and run within limits.

mod budget;
mod json;
mod lexer;
mod meter;

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    thread,
};

use minijinja::{Environment, Error, Value};
use serde::Serialize;

use self::budget::refuse;
pub(super) use self::{
    budget::{MAX_VALUE_BYTES, is_over_limit},
    json::spaced_json,
};
use crate::units::MIB;

const NAME: &str = "template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The compiler recurses once for each operator and each `elif`. Only what is touched takes memory.
const COMPILER_STACK_BYTES: usize = 256 * MIB;

/// A chat template in Jinja. Clones share what was compiled.
#[derive(Clone)]
pub struct ChatTemplate {
    jinja: Arc<Environment<'static>>,
    source: Arc<str>,
}

opaque_debug!(ChatTemplate);

impl ChatTemplate {
    /// Compiles a template, for [`ChatOptions::template`](crate::ChatOptions::template).
    pub fn new(source: &str) -> crate::Result<Self> {
        Self::compile(source).map_err(|error| crate::Error::invalid_input(format!("the chat template failed: {error}")))
    }

    pub(super) fn compile(source: &str) -> Result<Self, Error> {
        budget::within(source.len(), MAX_SOURCE_BYTES, "bytes of source")?;
        let compile = || {
            let mut jinja = environment();
            // Jinja reads any line ending as a newline.
            jinja.add_template_owned(NAME, meter::metered(&source.replace("\r\n", "\n"))?)?;
            Ok(Self { jinja: Arc::new(jinja), source: source.into() })
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            compiler.spawn_scoped(scope, compile).map_err(refuse)?.join().unwrap_or_else(|_| Err(cannot_run()))
        })
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    pub(super) fn render(&self, variables: &impl Serialize) -> Result<String, Error> {
        let render = || budget::spend(|| self.jinja.get_template(NAME)?.render(variables));
        panic::catch_unwind(AssertUnwindSafe(render)).unwrap_or_else(|_| Err(cannot_run()))
    }
}

fn cannot_run() -> Error {
    refuse("the template engine cannot run it")
}

/// With the settings and functions that `transformers` gives its templates.
fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    // Its errors would copy the conversation.
    jinja.set_debug(false);
    jinja.add_filter("tojson", json::tojson);
    jinja.add_filter("from_json", |text: &str| {
        serde_json::from_str::<serde_json::Value>(text).map(Value::from_serialize).map_err(refuse)
    });
    // MiniJinja takes none for an empty list, and Python does not.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_function("raise_exception", |reason: String| Err::<(), _>(refuse(reason)));
    jinja.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(refuse)
    });
    budget::add_checks(&mut jinja);
    jinja
}
