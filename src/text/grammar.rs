//! Grammars, which say at each step which tokens may come next. `llguidance` does the parsing.

use std::{
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value as Json, json};

use super::Tokenizer;
use crate::{
    Error, Result,
    error::require,
    units::{MIB, Size},
};

const MAX_GRAMMAR_BYTES: usize = MIB;
/// Room to indent, but not to write white space for ever, which small models are apt to.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// The form that a text must have.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// JSON that is valid by this schema. Properties come in the schema's order.
    JsonSchema(Json),
    /// A regular expression for the whole text, in the syntax of the `regex` crate.
    Regex(String),
    /// A context-free grammar, in llguidance's variant of Lark.
    Lark(String),
}

impl Constraint {
    /// As the right side of a rule in Lark.
    pub(super) fn rule(&self) -> Result<String> {
        Ok(match self {
            Self::JsonSchema(schema) => {
                require!(schema.is_object() || schema == true, "a JSON schema must be an object");
                json_rule(schema, false)
            }
            Self::Regex(pattern) => format!("/{}/", llguidance::regex_to_lark(pattern, "")),
            Self::Lark(grammar) => {
                let is_gbnf = grammar.lines().any(|line| line.split_whitespace().take(2).eq(["root", "::="]));
                require!(!is_gbnf, "the grammar is in GBNF; write it in Lark, or give a JSON schema");
                format!("%lark {{\n{grammar}\n}}")
            }
        })
    }
}

/// With `lenient`, keywords that cannot be enforced are ignored, and not refused.
pub(super) fn json_rule(schema: &Json, lenient: bool) -> String {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    let options = json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient, "coerce_one_of": lenient});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Json::Object(schema))
}

/// What all grammars of one vocabulary share.
pub(super) struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let ends = tokenizer.ends.iter().copied().filter(|&token| (token as usize) < tokenizer.bytes.len());
        let ends = Vec::from_iter(ends);
        let &first_end = ends.first().ok_or("it has no token that ends a text")?;
        let word = |(bytes, token): (&Vec<u8>, u32)| match tokenizer.control_spelling(token) {
            Some(spelling) => [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat(),
            // An end token gives no text, whatever its kind. And no UTF-8 has the marker's byte.
            None if ends.contains(&token) || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            None => bytes.clone(),
        };
        let words = Vec::from_iter(tokenizer.bytes.iter().zip(0..).map(word));
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string())?;
        factory.quiet();
        // Its long errors quote the reply.
        factory.limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}

/// A [`Constraint`], compiled for one model's vocabulary. Any number of replies can use it.
#[derive(Clone)]
pub struct Grammar(Arc<Matcher>);

opaque_debug!(Grammar);

// It never changes: each reply works on a copy.
impl UnwindSafe for Grammar {}
impl RefUnwindSafe for Grammar {}

impl Grammar {
    /// Fails if the constraint is malformed, too large, or asks for something that cannot be enforced.
    pub fn new(constraint: &Constraint, tokenizer: &Tokenizer) -> Result<Self> {
        Self::from_lark(format!("start: {}", constraint.rule()?), tokenizer)
    }

    pub(super) fn from_lark(source: String, tokenizer: &Tokenizer) -> Result<Self> {
        let limit = Size(MAX_GRAMMAR_BYTES);
        require!(source.len() <= MAX_GRAMMAR_BYTES, "the schema or grammar is over the limit of {limit}; simplify it");
        let compiler = tokenizer.grammars.get_or_init(|| GrammarCompiler::new(tokenizer)).as_ref();
        let compiler = compiler.map_err(|problem| {
            Error::unsupported(&tokenizer.file, format!("this model's output cannot be constrained: {problem}"))
        })?;
        let parser = compiler.0.create_parser(TopLevelGrammar::from_lark(source)).map_err(unusable)?;
        let mut matcher = Matcher::new(Ok(parser));
        // Some faults show only now, and every reply then finds its first step prepared.
        matcher.compute_mask_or_eos().map_err(unusable)?;
        Ok(Self(Arc::new(matcher)))
    }

    pub(crate) fn start(&self) -> GrammarState {
        GrammarState { matcher: self.0.deep_clone(), allowed: None, forced_bytes: None }
    }
}

/// How far one reply is in a grammar.
pub(crate) struct GrammarState {
    matcher: Matcher,
    /// The tokens that may come next, once they have been worked out.
    allowed: Option<SimpleVob>,
    /// Likewise, the bytes that must.
    forced_bytes: Option<Vec<u8>>,
}

opaque_debug!(GrammarState);

impl GrammarState {
    fn allowed(&mut self) -> Result<&SimpleVob> {
        let allowed = self.allowed.take().map_or_else(|| self.matcher.compute_mask_or_eos().map_err(unusable), Ok)?;
        Ok(self.allowed.insert(allowed))
    }

    fn forced_bytes(&mut self) -> &[u8] {
        // Looking ahead changes the parser's state.
        self.forced_bytes.get_or_insert_with(|| self.matcher.clone().compute_ff_bytes())
    }

    /// Works out the tokens that may come next, which can take milliseconds. An error comes again with the mask.
    pub fn prepare_mask(&mut self) {
        let _ = self.allowed();
    }

    /// The next token, if only one is allowed.
    pub fn forced_token(&mut self) -> Result<Option<u32>> {
        // A choice of bytes is a choice of tokens, and the mask can then wait until the devices are at work.
        if !self.matcher.is_stopped() && self.forced_bytes().is_empty() {
            return Ok(None);
        }
        let allowed = self.allowed()?;
        Ok(allowed.first_bit_set().filter(|_| allowed.num_set() == 1).map(|token| token as u32))
    }

    /// The usual tokens for the text that must come next. A model is free to spell it with others.
    pub fn likely_tokens(&mut self, tokenizer: &Tokenizer) -> Vec<u32> {
        let forced = self.forced_bytes();
        let Some(text) = forced.utf8_chunks().next().map(|chunk| chunk.valid()) else { return Vec::new() };
        let tokens = tokenizer.encode(text).unwrap_or_default();
        // Some tokenizers put a space before a text.
        let is_exact = tokens.iter().flat_map(|&token| tokenizer.bytes(token)).eq(text.as_bytes());
        if is_exact { tokens } else { Vec::new() }
    }

    /// Sets the logit of each token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.allowed()?;
        // A model may have more logits than its vocabulary has tokens.
        let words = allowed.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.allowed = None;
        self.forced_bytes = None;
        // Once the grammar is complete, only an end token can have been drawn.
        if self.matcher.is_stopped() { Ok(()) } else { self.matcher.consume_token(token).map_err(unusable) }
    }
}

fn unusable(error: impl std::fmt::Display) -> Error {
    // Its other lines quote the grammar that was made of the caller's. A regular expression's cause comes last.
    let message = format!("{error:#}");
    let cause = message.lines().skip(1).filter_map(|line| line.strip_prefix("error:"));
    let problem = String::from_iter(message.lines().take(1).chain(cause));
    Error::invalid_input(format!("the schema or grammar cannot be used: {problem}"))
}
