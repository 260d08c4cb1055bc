//! Text from a file or from standard input, as any editor saves it.

use std::{fs, io, path::Path};

use anyhow::{Result, anyhow};

use crate::{WrongUsage, args::ModelName};

pub const STDIN: &str = "standard input";

/// Refuses `-m -` where standard input already carries `what`.
pub fn claim_stdin(model: &ModelName, what: &str, remedy: &str) -> Result<()> {
    if model.is_stdin() {
        return Err(WrongUsage(format!("-m - and {what} cannot both come from standard input; {remedy}")).into());
    }
    Ok(())
}

/// The text of `-f`, where `-` is standard input. As in llama.cpp, a last newline is left out.
pub fn read_text(path: &Path, model: &ModelName) -> Result<String> {
    let text = if path == Path::new("-") {
        claim_stdin(model, "the text", "give one of them as a file")?;
        read_stdin()?
    } else {
        fs::read_to_string(path).map_err(|error| unreadable(&format!("-f {}", path.display()), error))?
    };
    let text = without_mark(&text).replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// Exactly as it comes.
pub fn read_stdin() -> Result<String> {
    io::read_to_string(io::stdin()).map_err(|error| unreadable(STDIN, error))
}

/// Without a byte-order mark.
pub fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

pub fn unreadable(name: &str, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::InvalidData => anyhow!("{name} is not UTF-8 text; convert it to UTF-8"),
        _ => anyhow!("{name}: {error}"),
    }
}
