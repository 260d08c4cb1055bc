//! Text from a file or from standard input, as any editor saves it.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use vkinfer::{
    Tokenizer,
    internal::{Size, decode_text},
};

use crate::{WrongUsage, model_name::ModelName};

pub const STDIN: &str = "standard input";

/// Refuses `-m -` where standard input already carries `what`.
pub fn claim_stdin(model: &ModelName, what: &str, remedy: &str) -> Result<()> {
    if model.is_stdin() {
        return Err(WrongUsage(format!("-m - and {what} cannot both come from standard input; {remedy}")).into());
    }
    Ok(())
}

/// The text of the file after `flag`, where `-` is standard input. As in llama.cpp, a last newline is left out.
pub fn read_text(flag: &str, path: &Path, model: &ModelName) -> Result<String> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { STDIN.to_owned() } else { format!("{flag} {}", path.display()) };
    let bytes = if is_stdin {
        claim_stdin(model, "the text", "give one of them as a file")?;
        read_all(&name, io::stdin())?
    } else {
        read_all(&name, File::open(path).map_err(|error| anyhow!("{name}: {error}"))?)?
    };
    let mut text = decode_text(&bytes).map_err(|problem| anyhow!("{name} {problem}"))?.replace("\r\n", "\n");
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    Ok(text)
}

/// Exactly as it comes.
pub fn read_stdin() -> Result<String> {
    String::from_utf8(read_all(STDIN, io::stdin())?).context("standard input is not UTF-8 text; convert it to UTF-8")
}

fn read_all(name: &str, reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = reader.take(Tokenizer::MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes);
    check_len(name, read.map_err(|error| anyhow!("{name}: {error}"))?)?;
    Ok(bytes)
}

pub fn check_len(name: &str, len: usize) -> Result<()> {
    let limit = Tokenizer::MAX_TEXT_BYTES;
    ensure!(len <= limit, "{name} is too long: it is over the limit of {}; shorten it", Size(limit));
    Ok(())
}

/// Whether a pipe or a file has text waiting on standard input. None of it is read.
pub fn stdin_has_text() -> bool {
    #[cfg(unix)]
    let is_waiting = rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0);
    #[cfg(not(unix))]
    let is_waiting = true;
    is_waiting && !io::stdin().is_terminal()
}
