//! Shows a reply that has to be parsed first: one with a constrained answer, with tool calls, or with channels.

use std::io::{self, Write};

use vkinfer::{ChatOptions, ChatPrompt, Message, ReplyParser, ReplyPart, internal};

use crate::terminal;

pub struct ParsedReply {
    parser: ReplyParser,
    /// A program is waiting for the answer, so reasoning goes to standard error.
    is_for_program: bool,
    is_reasoning: bool,
    /// All that has come so far.
    pub message: Message,
}

impl ParsedReply {
    /// `None` if the text can be shown as it is.
    pub fn new(prompt: &ChatPrompt, options: &ChatOptions) -> Option<Self> {
        let is_for_program = options.constraint.is_some() || !options.tools.is_empty();
        (is_for_program || internal::has_channels(prompt)).then(|| Self {
            parser: prompt.parser(),
            is_for_program,
            is_reasoning: false,
            message: Message::assistant(""),
        })
    }

    /// What to print for each piece of the reply, and at its end.
    pub fn shown(
        &mut self,
        pieces: impl Iterator<Item = vkinfer::Result<String>>,
    ) -> impl Iterator<Item = vkinfer::Result<String>> {
        pieces.map(Some).chain([None]).map(|piece| {
            let parts = match piece {
                Some(piece) => self.parser.push(&piece?),
                None => self.parser.finish(),
            };
            Ok(parts.into_iter().map(|part| self.show(part)).collect())
        })
    }

    fn show(&mut self, part: ReplyPart) -> String {
        let is_reasoning = matches!(part, ReplyPart::Reasoning(_));
        let marker = match (std::mem::replace(&mut self.is_reasoning, is_reasoning), is_reasoning) {
            (true, false) if self.is_for_program => {
                terminal::note("");
                ""
            }
            (true, false) => "</think>\n",
            (false, true) => "<think>",
            _ => "",
        };
        let text = match part {
            ReplyPart::Reasoning(text) => {
                self.message.reasoning += &text;
                if self.is_for_program {
                    let _ = write!(io::stderr(), "{}", console::style(terminal::escape(&text)).for_stderr().dim());
                    return String::new();
                }
                text
            }
            ReplyPart::Text(text) => {
                self.message.content += &text;
                text
            }
            ReplyPart::ToolCall(call) => {
                let is_first = self.message.content.is_empty() && self.message.tool_calls.is_empty();
                let line = serde_json::json!({"name": call.name, "arguments": call.arguments});
                self.message.tool_calls.push(call);
                format!("{}{line}", if is_first { "" } else { "\n" })
            }
            _ => String::new(),
        };
        format!("{marker}{text}")
    }
}
