//! A model's tokens by id, and the part that each plays.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

// Limits far above any real model.
pub(super) const MAX_TOKENS: usize = 1 << 22;
const MAX_TOKEN_BYTES: usize = 1 << 14;
const MAX_MARKER_BYTES: usize = 1 << 22;

/// What models write before and after their reasoning.
pub const REASONING_MARKERS: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<|START_THINKING|>", "<|END_THINKING|>"],
    ["<|channel>", "<channel|>"],
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Reached by merging.
    Ordinary,
    /// Found by its spelling in any text, like `<think>`.
    Added,
    /// Found by its spelling, but never in a user's text. It has no text of its own.
    Control,
    /// Fills a gap in the ids.
    #[default]
    Unused,
}

#[derive(Clone, Default)]
pub(super) struct Token {
    pub spelling: String,
    pub kind: Kind,
}

impl Token {
    pub fn new(spelling: &str, declared: Kind) -> Self {
        let kind = if spelling.is_empty() { Kind::Unused } else { declared };
        Self { spelling: spelling.to_owned(), kind }
    }

    /// Whether it is found by its spelling, before any merging.
    pub fn is_marker(&self) -> bool {
        matches!(self.kind, Kind::Added | Kind::Control)
    }
}

pub(super) fn check_limits(tokens: &[Token]) -> Result<(), String> {
    let within = |count: usize, limit: usize, what: &str| match count <= limit {
        true => Ok(()),
        false => Err(format!("it has {count} {what}, over the limit of {limit}")),
    };
    let len = |token: &Token| token.spelling.len();
    within(tokens.len(), MAX_TOKENS, "tokens")?;
    within(tokens.iter().map(len).max().unwrap_or(0), MAX_TOKEN_BYTES, "bytes in one token")?;
    within(tokens.iter().filter(|it| it.is_marker()).map(len).sum(), MAX_MARKER_BYTES, "bytes of added tokens")
}

/// The ids that merging may reach, which no control token is among.
pub(super) fn mergeable(tokens: &[Token]) -> HashMap<Box<str>, u32> {
    let allowed = tokens.iter().zip(0..).filter(|(token, _)| token.kind != Kind::Control);
    let mut ids = HashMap::with_capacity(tokens.len());
    ids.extend(allowed.map(|(token, id)| (token.spelling.as_str().into(), id)));
    ids
}

/// Searches for many spellings at once, in memory that is proportional to their length.
pub(super) fn finder<'a>(spellings: impl Iterator<Item = &'a String>, kind: MatchKind) -> Result<AhoCorasick, String> {
    let mut builder = AhoCorasick::builder();
    builder.match_kind(kind).kind(Some(AhoCorasickKind::NoncontiguousNFA)).dense_depth(1);
    builder.build(spellings).map_err(|error| error.to_string())
}
