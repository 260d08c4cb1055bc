//! Tokens to text, as they come.

use super::{REASONING_MARKERS, Tokenizer, is_markup, utf8::Utf8Stream};

/// Which control tokens are spelt out in generated text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ControlTokens {
    /// None.
    #[default]
    Hidden,
    /// Those that enclose reasoning, such as `[THINK]`. Without them it would run into the answer.
    Reasoning,
    /// All, with the one that ends the text.
    Shown,
    /// Those that a [`ReplyParser`](crate::ReplyParser) needs: the markers of reasoning, channels and tool calls.
    Markup,
}

/// Turns tokens into text one at a time. A character that several tokens spell comes out with the last of them.
#[derive(Debug, Default)]
pub struct Decoder {
    control_tokens: ControlTokens,
    text: Utf8Stream,
}

impl Decoder {
    /// A decoder at the start of a text.
    pub fn new(control_tokens: ControlTokens) -> Self {
        Self { control_tokens, text: Utf8Stream::default() }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> String {
        let ends_text = tokenizer.ends_text(token);
        let is_shown = |spelling: &str| match self.control_tokens {
            ControlTokens::Hidden => false,
            ControlTokens::Reasoning => REASONING_MARKERS.as_flattened().contains(&spelling),
            ControlTokens::Shown => true,
            ControlTokens::Markup => !ends_text && is_markup(spelling),
        };
        let bytes = match tokenizer.control_spelling(token) {
            Some(spelling) if is_shown(spelling) => spelling.as_bytes(),
            _ if ends_text => &[],
            _ => tokenizer.bytes(token),
        };
        self.text.push(bytes)
    }

    /// Ends the text. The start of a character whose end never came is U+FFFD.
    pub fn finish(&mut self) -> String {
        self.text.finish()
    }
}
