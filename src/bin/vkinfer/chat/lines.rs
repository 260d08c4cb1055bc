//! The user's messages, from a line editor or from a pipe.

use std::io::{self, BufRead, IsTerminal};

use anyhow::{Result, anyhow, ensure};
use encoding_rs::{Decoder, DecoderResult, UTF_8};
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers, error::ReadlineError};
use vkinfer::internal::NotText;

use crate::input::{self, STDIN};

pub enum Lines {
    Typed(Box<DefaultEditor>),
    Piped(Pipe),
}

impl Lines {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Piped(Pipe { decoder: UTF_8.new_decoder(), text: String::new(), end: None }));
        }
        // Editing goes to the terminal itself, so that standard output has only the replies.
        let mut editor = DefaultEditor::with_config(Config::builder().behavior(Behavior::PreferTerm).build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        Ok(Self::Typed(Box::new(editor)))
    }

    pub fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    pub fn next(&mut self) -> Result<Option<String>> {
        let editor = match self {
            Self::Typed(editor) => editor,
            Self::Piped(pipe) => return pipe.next(),
        };
        let mut message = String::new();
        loop {
            let line = match editor.readline(if message.is_empty() { "> " } else { ". " }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(anyhow!("cannot read the terminal: {error}")),
            };
            // Not every terminal passes Alt-Enter on.
            let Some(unfinished) = line.strip_suffix('\\') else {
                message += &line;
                editor.add_history_entry(&message)?;
                return Ok(Some(message));
            };
            message = message + unfinished + "\n";
        }
    }

    /// Enter alone is yes. A pipe is never asked, and says no.
    pub fn confirm(&mut self, question: &str) -> bool {
        let Self::Typed(editor) = self else { return false };
        let answer = editor.readline(&format!("{question} [Y/n] "));
        answer.is_ok_and(|answer| ["", "y", "yes"].contains(&&*answer.trim().to_lowercase()))
    }
}

/// Gives each line as soon as it has come, since the writer may be waiting for the reply.
pub struct Pipe {
    decoder: Decoder,
    text: String,
    /// Why no more text will come. The lines before a fault are still answered.
    end: Option<DecoderResult>,
}

impl Pipe {
    fn next(&mut self) -> Result<Option<String>> {
        let mut searched = 0;
        while !self.text[searched..].contains('\n') && self.end.is_none() {
            input::check_len("a line of standard input", self.text.len())?;
            searched = self.text.len();
            self.read()?;
        }
        let newline = self.text.find('\n');
        let line = String::from_iter(self.text.drain(..newline.map_or(self.text.len(), |at| at + 1)));
        ensure!(!line.contains('\0'), "{STDIN} {}", NotText::Nul);
        ensure!(newline.is_some() || self.end == Some(DecoderResult::InputEmpty), "{STDIN} {}", NotText::Malformed);
        Ok(line.lines().next().map(str::to_owned))
    }

    fn read(&mut self) -> Result<()> {
        let mut stdin = io::stdin().lock();
        let bytes = stdin.fill_buf().map_err(|error| anyhow!("{STDIN}: {error}"))?;
        let is_last = bytes.is_empty();
        self.text.reserve(self.decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (outcome, count) = self.decoder.decode_to_string_without_replacement(bytes, &mut self.text, is_last);
        stdin.consume(count);
        if is_last || outcome != DecoderResult::InputEmpty {
            self.end = Some(outcome);
        }
        Ok(())
    }
}
