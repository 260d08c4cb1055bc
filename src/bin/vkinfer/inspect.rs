//! `vkinfer inspect`

use anyhow::Result;
use serde_json::{Value as Json, json};
use vkinfer::internal::{Inspection, Size};

use crate::{
    hints,
    model_name::ModelName,
    terminal::{self, out, row},
};

/// Longer lists, such as the vocabulary, are only counted.
const MAX_ENTRIES: usize = 256;
const MAX_COLUMNS: usize = 72;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelName,
}

pub fn main(args: Args) -> Result<()> {
    let Inspection { mut metadata, types, problem, .. } =
        Inspection::read(args.model.header_source()?, args.model.pre_tokenizer.as_deref())?;
    for value in metadata.values_mut() {
        if let Some(entries) = value.as_array().map(Vec::len).filter(|&entries| entries > MAX_ENTRIES) {
            *value = json!({"entries": entries});
        }
    }
    let problem = problem.map(|error| hints::with_flags(&error));
    if args.json {
        return terminal::json(
            &json!({"can_run": problem.is_none(), "problem": problem, "types": types, "metadata": metadata}),
        );
    }
    let settings = metadata.iter().map(|(key, value)| row![brief(&key.escape_debug().to_string()), describe(value)]);
    terminal::table(&["setting", "value"], settings)?;
    out!("")?;
    let size = |bytes: Option<usize>| bytes.map_or("-".to_owned(), |bytes| Size(bytes).to_string());
    let rows = types.iter().map(|it| row![it.name, it.tensors, it.weights, size(it.bytes)]);
    terminal::table(&["type", "tensors", "weights", "size"], rows)?;
    match problem {
        None => Ok(out!("\nvkinfer can run this model; `vkinfer plan` shows whether it fits")?),
        Some(problem) => Ok(out!("\nvkinfer cannot run this model: {}", terminal::escape(&problem))?),
    }
}

fn describe(value: &Json) -> String {
    match value {
        // GGUF holds single precision, which widening would print with a tail of noise.
        Json::Number(number) if number.is_f64() => format!("{:?}", number.as_f64().unwrap_or_default() as f32),
        _ => brief(&value.to_string()),
    }
}

fn brief(text: &str) -> String {
    text.char_indices().nth(MAX_COLUMNS).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}
