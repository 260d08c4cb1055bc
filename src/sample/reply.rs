//! The text of a reply, token by token, and what ends it.

use super::{LogitsRule, Sampler, Sampling, check_finite};
use crate::{
    ChatPrompt, ControlTokens, Decoder, Grammar, Result, Tokenizer,
    error::require,
    text::{GrammarState, StopStrings},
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
    /// Allows only the tokens that keep the text within this grammar.
    pub grammar: Option<Grammar>,
    /// Changes the logits before each draw.
    pub rule: Option<LogitsRule>,
    /// Goes on after a token that ends the text, as a benchmark may want.
    pub ignore_end: bool,
}

impl GenerateOptions {
    /// These options, with the prompt's grammar, and with the markers that its parser needs in the text.
    pub fn for_chat(&self, prompt: &ChatPrompt) -> Self {
        let grammar = prompt.grammar.clone().or_else(|| self.grammar.clone());
        Self { grammar, control_tokens: ControlTokens::Markup, ..self.clone() }
    }

    /// Fails as a generation with these options would, on a model with so many logits.
    pub(crate) fn check(&self, prompt: &[u32], vocabulary: usize) -> Result<()> {
        require!(!prompt.is_empty(), "the prompt is empty, and this model has no token to begin with; give some text");
        require!(!self.stop.iter().any(String::is_empty), "a stop string cannot be empty");
        for (token, _) in &self.sampling.logit_bias {
            require!((*token as usize) < vocabulary, "the logit bias names token {token}; the model has {vocabulary}");
        }
        self.sampling.check()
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
    pub sampler: Sampler,
    grammar: Option<GrammarState>,
    rule: Option<LogitsRule>,
    max_tokens: usize,
    ignore_end: bool,
    decoder: Decoder,
    stops: StopStrings,
}

impl Reply {
    pub fn new(prompt: &[u32], options: &GenerateOptions, vocabulary: usize) -> Result<Self> {
        options.check(prompt, vocabulary)?;
        Ok(Self {
            tokens: Vec::new(),
            stop_reason: None,
            sampler: Sampler::new(&options.sampling)?,
            grammar: options.grammar.as_ref().map(Grammar::start),
            rule: options.rule.clone(),
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            ignore_end: options.ignore_end,
            decoder: Decoder::new(options.control_tokens),
            stops: StopStrings::new(&options.stop),
        })
    }

    pub fn is_at_limit(&self) -> bool {
        self.tokens.len() == self.max_tokens
    }

    /// How many of the likeliest tokens are enough to draw from. `None` if it takes all logits.
    pub fn candidates(&self) -> Option<usize> {
        self.sampler.candidates().filter(|_| self.grammar.is_none() && self.rule.is_none())
    }

    /// Does the part of the next draw that needs no logits.
    pub fn prepare_draw(&mut self) {
        self.grammar.iter_mut().for_each(GrammarState::prepare_mask);
    }

    /// Draws the token after `tokens`, from all logits.
    pub fn draw(&mut self, tokens: &[u32], logits: &[f32]) -> Result<u32> {
        if self.grammar.is_none() && self.rule.is_none() {
            return self.sampler.sample_after(tokens, logits);
        }
        check_finite(logits)?;
        let mut logits = logits.to_vec();
        if let Some(rule) = &self.rule {
            rule.apply(&self.tokens, &mut logits);
        }
        self.grammar.iter_mut().try_for_each(|grammar| grammar.mask(&mut logits))?;
        let token = self.sampler.sample_allowed(tokens, &mut logits)?;
        self.grammar.iter_mut().try_for_each(|grammar| grammar.accept(token))?;
        Ok(token)
    }

    /// Draws the next token without logits, if the grammar leaves no choice.
    pub fn draw_forced(&mut self) -> Result<Option<u32>> {
        // A rule must hear of every draw, and it or a bias may forbid the token.
        let is_plain = self.rule.is_none() && !self.sampler.has_bias();
        let Some(grammar) = self.grammar.as_mut().filter(|_| is_plain) else { return Ok(None) };
        let Some(token) = grammar.forced_token()? else { return Ok(None) };
        // The random numbers go on as they would have.
        self.sampler.draw(&[0.0, token as f32])?;
        grammar.accept(token).map(|()| Some(token))
    }

    /// A guess at the next tokens, where the grammar forces their text.
    pub fn likely_tokens(&mut self, tokenizer: &Tokenizer) -> Vec<u32> {
        self.grammar.as_mut().map_or(Vec::new(), |grammar| grammar.likely_tokens(tokenizer))
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - self.tokens.len()
    }

    /// Returns the text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> String {
        let text = self.stops.push(&self.decoder.push(token, tokenizer));
        // After the end of a grammar nothing else could come.
        if tokenizer.ends_text(token) && (!self.ignore_end || self.grammar.is_some()) {
            return text + &self.stop(StopReason::EndOfText);
        }
        self.tokens.push(token);
        if self.stops.found().is_some() {
            self.stop_reason = Some(StopReason::StopString);
        }
        text
    }

    /// Returns the text that was held back.
    pub fn stop(&mut self, reason: StopReason) -> String {
        self.stop_reason = Some(reason);
        self.stops.push(&self.decoder.finish()) + &self.stops.finish()
    }

    /// The one that ended the text.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }
}
