//! Parts a reply into reasoning, text and tool calls, as it streams.

use std::sync::Arc;

use super::{
    Tool, ToolCall,
    calls::CallReader,
    cursor::{Cursor, Halt, Parsed, is_name_letter},
    dialect::{Dialect, HEADER_END, THOUGHTS},
};

/// Anything longer is text that only looks like a channel's header.
const MAX_HEADER_BYTES: usize = 256;
/// A call that is longer than this is read again only when a piece could end it.
const SHORT_CALL_BYTES: usize = 1024;

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// More of what the model thinks, without its markers.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A whole call, with its arguments typed by the tool's schema.
    ToolCall(ToolCall),
}

/// Where the unread text begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    /// At the start of the reply, or with channels at the start of a message.
    Start,
    /// In reasoning that this marker ends.
    Reasoning(&'static str),
    /// In text. The marker, if there is one, is left out and leads back to a start.
    Text(Option<&'static str>),
}

/// Parts a reply into reasoning, text and tool calls. Made by [`ChatPrompt::parser`](crate::ChatPrompt::parser).
///
/// The parts do not depend on how the text is cut into pieces. A call is held back until it is whole, and one
/// that cannot be read comes back as text.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    dialect: Dialect,
    /// Empty if nothing is taken for a call.
    tools: Arc<[Tool]>,
    /// A grammar makes a model close its reasoning. Left alone, it may go straight on to a call.
    calls_end_reasoning: bool,
    place: Place,
    unread: String,
    reasoning: Trimmer,
    text: Trimmer,
    has_called: bool,
    parts: Vec<ReplyPart>,
}

/// Keeps the white space around markers out of a stream of text.
#[derive(Clone, Debug, Default)]
struct Trimmer {
    has_begun: bool,
    /// Held back until something follows it.
    spaces: String,
}

impl Trimmer {
    fn push(&mut self, piece: &str) -> String {
        let piece = if self.has_begun { piece } else { piece.trim_start() };
        let (words, spaces) = piece.split_at(piece.trim_end().len());
        let text = if words.is_empty() { String::new() } else { std::mem::take(&mut self.spaces) + words };
        self.has_begun |= !words.is_empty();
        self.spaces += spaces;
        text
    }
}

impl ReplyParser {
    pub(super) fn new(dialect: Dialect, tools: &[Tool], place: Place, has_grammar: bool) -> Self {
        Self {
            dialect,
            tools: tools.into(),
            calls_end_reasoning: !has_grammar,
            place,
            unread: String::new(),
            reasoning: Trimmer::default(),
            // After a prefill, a first space belongs to the text.
            text: Trimmer { has_begun: matches!(place, Place::Text(_)), spaces: String::new() },
            has_called: false,
            parts: Vec::new(),
        }
    }

    /// Takes more of the reply's text, and returns the parts that are now certain.
    pub fn push(&mut self, piece: &str) -> Vec<ReplyPart> {
        let is_in_long_call = self.unread.len() > SHORT_CALL_BYTES;
        self.unread += piece;
        if !is_in_long_call || piece.contains(['>', '}', ']']) {
            while self.advance(false) {}
        }
        std::mem::take(&mut self.parts)
    }

    /// Ends the reply, and returns what was held back.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        while self.advance(true) {}
        if !self.has_called && !self.text.spaces.is_empty() {
            self.parts.push(ReplyPart::Text(std::mem::take(&mut self.text.spaces)));
        }
        std::mem::take(&mut self.parts)
    }

    /// Returns whether there may be more to do with the text at hand.
    fn advance(&mut self, is_final: bool) -> bool {
        let unread = std::mem::take(&mut self.unread);
        let mut cursor = Cursor { rest: &unread, is_final };
        let outcome = match (self.place, self.dialect.channels) {
            (Place::Start, None) => self.start(&mut cursor),
            (Place::Start, Some(channels)) => self.header(&mut cursor, channels.end),
            (Place::Reasoning(end), _) => self.prose(&mut cursor, Some(end)),
            (Place::Text(end), _) => self.prose(&mut cursor, end),
        };
        let read = unread.len() - cursor.rest.len();
        self.unread = unread;
        self.unread.drain(..read);
        outcome.is_ok()
    }

    fn start(&mut self, cursor: &mut Cursor<'_>) -> Parsed<()> {
        for [open, close] in THOUGHTS {
            if cursor.eat(open)? {
                self.place = Place::Reasoning(close);
                return Ok(());
            }
        }
        // With no marker, only the name of a tool tells a call from an answer in JSON.
        if !(self.dialect.is_bare && self.take_calls(cursor, "", true)?) {
            self.place = Place::Text(None);
        }
        Ok(())
    }

    fn header(&mut self, cursor: &mut Cursor<'_>, end: &'static str) -> Parsed<()> {
        let is_markup = cursor.sees("<|")?;
        let mut body = *cursor;
        let header = match body.until(HEADER_END) {
            Ok(header) if header.len() <= MAX_HEADER_BYTES && (is_markup || cursor.sees("to=")?) => header,
            Err(halt)
                if cursor.rest.len() < MAX_HEADER_BYTES + HEADER_END.len() && (is_markup || cursor.sees("to=")?) =>
            {
                // A header that was cut short says nothing.
                return Err(halt);
            }
            _ => {
                self.place = Place::Text(Some(end));
                return Ok(());
            }
        };
        let recipient = header.split_once("to=").and_then(|(_, after)| after.split(|it| !is_name_letter(it)).next());
        self.place = match recipient {
            Some("self") => Place::Reasoning(end),
            None if header.contains("analysis") => Place::Reasoning(end),
            None | Some("user") => Place::Text(Some(end)),
            Some(name) => match self.take_calls(&mut body, name.strip_prefix("functions.").unwrap_or(name), false)? {
                true => Place::Start,
                false => Place::Text(Some(end)),
            },
        };
        *cursor = body;
        Ok(())
    }

    /// Reasoning or text, up to the next marker, and then that marker.
    fn prose(&mut self, cursor: &mut Cursor<'_>, end: Option<&'static str>) -> Parsed<()> {
        let is_reasoning = matches!(self.place, Place::Reasoning(_));
        let has_channels = self.dialect.channels.is_some();
        let may_call = !self.tools.is_empty() && !has_channels && (!is_reasoning || self.calls_end_reasoning);
        let call_open = may_call.then(|| self.dialect.open.trim());
        let markers = Vec::from_iter(end.into_iter().chain(call_open));

        let text = cursor.rest;
        let may_begin_marker = |&start: &usize| {
            let tail = &text[start..];
            markers.iter().any(|marker| tail.starts_with(marker) || !cursor.is_final && marker.starts_with(tail))
        };
        let start = text.char_indices().map(|(start, _)| start).find(may_begin_marker).unwrap_or(text.len());
        self.write(&text[..start]);
        cursor.rest = &text[start..];
        let marker = markers.iter().find(|marker| cursor.rest.starts_with(**marker)).ok_or(Halt::Incomplete)?;

        if Some(*marker) == end {
            cursor.rest = &cursor.rest[marker.len()..];
            self.place = if has_channels || self.dialect.is_bare { Place::Start } else { Place::Text(None) };
        } else if self.take_calls(cursor, "", is_reasoning)? {
            // The marker that should have ended the reasoning may still come.
            self.place = Place::Text(end);
        } else {
            self.write(marker);
            cursor.rest = &cursor.rest[marker.len()..];
        }
        Ok(())
    }

    /// Returns whether calls come next. Otherwise the cursor stays where it was.
    fn take_calls(&mut self, cursor: &mut Cursor<'_>, recipient: &str, only_known: bool) -> Parsed<bool> {
        if self.tools.is_empty() {
            return Ok(false);
        }
        let reader = CallReader { dialect: &self.dialect, tools: &self.tools };
        let mut after = *cursor;
        let calls = match reader.section(&mut after, recipient) {
            Ok(calls) if !only_known || calls.iter().all(|call| reader.knows(call)) => calls,
            Err(Halt::Incomplete) => return Err(Halt::Incomplete),
            Ok(_) | Err(Halt::Invalid) => return Ok(false),
        };
        *cursor = after;
        self.has_called = true;
        self.parts.extend(calls.into_iter().map(ReplyPart::ToolCall));
        Ok(true)
    }

    fn write(&mut self, piece: &str) {
        let (text, part): (String, fn(String) -> ReplyPart) = match self.place {
            Place::Reasoning(_) => (self.reasoning.push(piece), ReplyPart::Reasoning),
            Place::Start | Place::Text(_) => (self.text.push(piece), ReplyPart::Text),
        };
        self.parts.extend((!text.is_empty()).then(|| part(text)));
    }
}
