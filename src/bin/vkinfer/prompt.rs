//! The flags with which `run` and `chat` begin a conversation.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{WrongUsage, input, model_name::ModelName};

#[derive(clap::Args)]
pub struct PromptArgs {
    /// The question, or with --raw the text to continue [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from this file, or - for standard input; with -p, what follows that text
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Instructions that come before the question
    #[arg(long, visible_alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Read them from this file
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    system_prompt_file: Option<PathBuf>,
    /// Take \n, \r, \t, \', \" and \\ in -p, --system and --stop for the characters that they stand for
    #[arg(short, long)]
    escape: bool,
}

impl PromptArgs {
    pub fn has_text(&self) -> bool {
        self.prompt.is_some() || self.file.is_some()
    }

    pub fn names_stdin(&self) -> bool {
        self.file.iter().chain(&self.system_prompt_file).any(|path| path == Path::new("-"))
    }

    /// `-p` and `-f`, with an empty line between them.
    pub fn text(&self, model: &ModelName) -> Result<Option<String>> {
        let prompt = self.prompt.as_deref().map(|text| self.unescaped(text));
        let Some(path) = &self.file else { return Ok(prompt) };
        let contents = input::read_text("-f", path, model)?;
        if contents.is_empty() {
            return Err(WrongUsage(format!("there is no prompt in -f {}: it is empty", path.display())).into());
        }
        Ok(Some(prompt.map_or_else(String::new, |prompt| prompt + "\n\n") + &contents))
    }

    pub fn system(&self, model: &ModelName) -> Result<Option<String>> {
        match &self.system_prompt_file {
            Some(path) => input::read_text("--system-prompt-file", path, model).map(Some),
            None => Ok(self.system.as_deref().map(|text| self.unescaped(text))),
        }
    }

    /// The text of a flag. Without `--escape`, a backslash is a backslash.
    pub fn unescaped(&self, text: &str) -> String {
        const ESCAPES: [(&str, &str); 5] = [(r"\n", "\n"), (r"\r", "\r"), (r"\t", "\t"), (r"\'", "'"), ("\\\"", "\"")];
        if !self.escape {
            return text.to_owned();
        }
        let unescape = |run: &str| ESCAPES.iter().fold(run.to_owned(), |run, (from, to)| run.replace(from, to));
        Vec::from_iter(text.split(r"\\").map(unescape)).join(r"\")
    }
}
