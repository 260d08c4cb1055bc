//! Writes a reply to standard output as it comes.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use vkinfer::{Tokenizer, internal::REASONING_MARKERS};

use crate::terminal;

/// A pipe gets the text as it is. At a terminal, reasoning is dim and the answer starts a line.
#[derive(Default)]
pub struct Printer {
    is_reasoning: bool,
    /// Whether the answer is about to begin, after reasoning.
    needs_new_line: bool,
}

impl Printer {
    /// Some templates open the reasoning themselves.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(8)..]);
        let is_reasoning = REASONING_MARKERS.iter().any(|[open, _]| tail.trim_end().ends_with(open));
        Self { is_reasoning, needs_new_line: false }
    }

    /// Prints each piece, and then a newline. An answer starts a line, so it loses the space that some
    /// vocabularies put before every word. A continuation keeps it.
    pub fn print(mut self, pieces: impl Iterator<Item = vkinfer::Result<String>>, is_answer: bool) -> Result<()> {
        let mut stdout = io::stdout();
        let is_terminal = stdout.is_terminal();
        let mut text = String::new();
        for piece in pieces {
            let piece = piece?;
            let piece = piece.strip_prefix(' ').filter(|_| is_answer && text.is_empty()).unwrap_or(&piece);
            let shown = if is_terminal { self.styled(&text, piece) } else { piece.to_owned() };
            text.push_str(piece);
            write!(stdout, "{shown}")?;
            stdout.flush()?;
        }
        Ok(writeln!(stdout)?)
    }

    /// A marker may be spread over several pieces, so the text before counts too.
    fn styled(&mut self, before: &str, piece: &str) -> String {
        let longest = REASONING_MARKERS.as_flattened().iter().map(|marker| marker.len()).max().unwrap_or(0);
        let mut recent = before.as_bytes()[before.len().saturating_sub(longest)..].to_vec();
        let mut shown = String::new();
        // Every marker ends with one of these.
        for run in piece.split_inclusive(['>', ']']) {
            recent.extend(run.as_bytes());
            if std::mem::take(&mut self.needs_new_line) && !run.starts_with('\n') {
                shown.push('\n');
            }
            self.is_reasoning |= REASONING_MARKERS.iter().any(|[open, _]| recent.ends_with(open.as_bytes()));
            let run = terminal::escape(run);
            shown += &if self.is_reasoning { console::style(run).dim().to_string() } else { run };
            if self.is_reasoning && REASONING_MARKERS.iter().any(|[_, close]| recent.ends_with(close.as_bytes())) {
                self.is_reasoning = false;
                self.needs_new_line = true;
            }
        }
        shown
    }
}
