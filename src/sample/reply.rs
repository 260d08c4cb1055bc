//! The text of a reply, token by token, and what ends it.

use super::Sampling;
use crate::{
    Result, Tokenizer,
    error::require,
    text::{REASONING_MARKERS, StopStrings, Utf8Stream},
};

/// How text is generated.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. By default, until the model or the context ends the text.
    pub max_tokens: Option<usize>,
    /// How each is drawn.
    pub sampling: Sampling,
    /// The text ends before the first of these, however many tokens spell it.
    pub stop: Vec<String>,
    /// Which control tokens are spelt out in the text.
    pub control_tokens: ControlTokens,
}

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
}

impl ControlTokens {
    fn shows(self, spelling: &str) -> bool {
        match self {
            Self::Hidden => false,
            Self::Reasoning => REASONING_MARKERS.as_flattened().contains(&spelling),
            Self::Shown => true,
        }
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model ended its text or its turn.
    EndOfText,
    /// It reached [`GenerateOptions::max_tokens`].
    TokenLimit,
    /// The context has no room for another token.
    ContextFull,
    /// There was an error.
    Failed,
    /// The model wrote one of [`GenerateOptions::stop`].
    StopString,
    /// [`Engine::cancel`](crate::Engine::cancel) was called.
    Cancelled,
}

#[derive(Debug)]
pub(crate) struct Reply {
    /// Without the one that ended the text.
    pub tokens: Vec<u32>,
    pub stop_reason: Option<StopReason>,
    max_tokens: usize,
    control_tokens: ControlTokens,
    text: Utf8Stream,
    stops: StopStrings,
}

impl Reply {
    pub fn new(prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        require!(!prompt.is_empty(), "the prompt is empty, and this model has no token to begin with; give some text");
        require!(!options.stop.iter().any(String::is_empty), "a stop string cannot be empty");
        Ok(Self {
            tokens: Vec::new(),
            stop_reason: None,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            control_tokens: options.control_tokens,
            text: Utf8Stream::default(),
            stops: StopStrings::new(&options.stop),
        })
    }

    pub fn is_at_limit(&self) -> bool {
        self.tokens.len() == self.max_tokens
    }

    /// Returns the text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> String {
        let ends_text = tokenizer.ends_text(token);
        let bytes = match tokenizer.control_spelling(token) {
            Some(spelling) if self.control_tokens.shows(spelling) => spelling.as_bytes(),
            _ if ends_text => &[],
            _ => tokenizer.bytes(token),
        };
        let text = self.stops.push(&self.text.push(bytes));
        if ends_text {
            return text + &self.stop(StopReason::EndOfText);
        }
        self.tokens.push(token);
        if self.stops.is_found() {
            self.stop_reason = Some(StopReason::StopString);
        }
        text
    }

    /// Returns the text that was held back.
    pub fn stop(&mut self, reason: StopReason) -> String {
        self.stop_reason = Some(reason);
        self.stops.push(&self.text.finish()) + &self.stops.finish()
    }
}
