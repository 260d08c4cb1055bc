//! Generation, as an iterator of text.

use super::{Sampler, Sampling, Session};
use crate::{
    Result,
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

/// Why a [`Generation`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model ended its text or its turn.
    EndOfText,
    /// It reached [`GenerateOptions::max_tokens`].
    TokenLimit,
    /// The session has no room for another token.
    ContextFull,
    /// An error was yielded.
    Failed,
    /// The model wrote one of [`GenerateOptions::stop`].
    StopString,
}

/// Pieces of generated text, each valid UTF-8 and not empty. Made by [`Session::generate`].
#[derive(Debug)]
pub struct Generation<'a> {
    session: &'a mut Session,
    sampler: Sampler,
    max_tokens: usize,
    tokens: Vec<u32>,
    control_tokens: ControlTokens,
    text: Utf8Stream,
    stops: StopStrings,
    stop_reason: Option<StopReason>,
}

impl<'a> Generation<'a> {
    pub(super) fn start(session: &'a mut Session, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        require!(!prompt.is_empty(), "the prompt is empty, and this model has no token to begin with; give some text");
        require!(!options.stop.iter().any(String::is_empty), "a stop string cannot be empty");
        session.canceller.reset();
        let sampler = Sampler::new(&options.sampling)?;
        session.model.tokenizer()?;
        let known = session.tokens.iter().zip(prompt).take_while(|(held, wanted)| held == wanted).count();
        session.rewind(known);
        session.append(&prompt[known..], None)?;
        session.runner.wait()?;
        let max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        Ok(Self {
            session,
            sampler,
            max_tokens,
            tokens: Vec::new(),
            control_tokens: options.control_tokens,
            text: Utf8Stream::default(),
            stops: StopStrings::new(&options.stop),
            stop_reason: None,
        })
    }

    /// The tokens generated so far, without the one that ended the text.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// `None` until it has ended.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason
    }

    /// The text that one more token completes, which may be none.
    fn advance(&mut self) -> Result<String> {
        if self.tokens.len() == self.max_tokens {
            return Ok(self.stop(StopReason::TokenLimit));
        }
        self.session.canceller.check()?;
        if let Some(&last) = self.tokens.last() {
            if self.session.tokens.len() == self.session.context() {
                return Ok(self.stop(StopReason::ContextFull));
            }
            self.session.append(&[last], None)?;
        }
        let token = self.session.draw(&mut self.sampler)?;
        let tokenizer = self.session.model.tokenizer()?;
        let ends_text = tokenizer.ends_text(token);
        let bytes = match tokenizer.control_spelling(token) {
            Some(spelling) if self.control_tokens.shows(spelling) => spelling.as_bytes(),
            _ if ends_text => &[],
            _ => tokenizer.bytes(token),
        };
        let text = self.stops.push(&self.text.push(bytes));
        if ends_text {
            return Ok(text + &self.stop(StopReason::EndOfText));
        }
        self.tokens.push(token);
        if self.stops.is_found() {
            self.stop_reason = Some(StopReason::StopString);
        }
        Ok(text)
    }

    /// Returns the text that was held back.
    fn stop(&mut self, reason: StopReason) -> String {
        self.stop_reason = Some(reason);
        self.stops.push(&self.text.finish()) + &self.stops.finish()
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.stop_reason.is_none() {
            match self.advance() {
                Ok(text) if text.is_empty() => {}
                Ok(text) => return Some(Ok(text)),
                Err(error) => {
                    self.stop(StopReason::Failed);
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
