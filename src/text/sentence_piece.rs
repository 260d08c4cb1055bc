//! GGUF's `llama` vocabulary: SentencePiece, which merges pairs by the score of their result.

use std::collections::HashMap;

use super::{
    merge::{Merge, Symbol, merge},
    vocabulary::{self, Token},
};

/// Stands for a space.
pub(super) const SPACE: &str = "▁";

pub(super) struct SentencePiece {
    ids: HashMap<Box<str>, u32>,
    /// By token: how many have a higher score.
    ranks: Vec<u32>,
    fallback: ByteFallback,
    space_prefix: bool,
}

impl SentencePiece {
    /// `scores` has one for each token.
    pub fn new(tokens: &[Token], scores: &[f64], unknown: Option<u32>, space_prefix: bool) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        let ranks = scores.iter().map(|score| sorted.partition_point(|other| other > score) as u32).collect();
        let ids = vocabulary::mergeable(tokens);
        Self { fallback: ByteFallback::new(&ids, unknown), ids, ranks, space_prefix }
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = [if self.space_prefix { SPACE } else { "" }, &text.replace(' ', SPACE)].concat();
        let token = |spelling: &str| self.ids.get(spelling).copied();
        let join = |left: Symbol, right: Symbol| {
            token(&text[left.start..right.end]).map(|token| Merge { rank: self.ranks[token as usize], token })
        };
        for Symbol { start, end, token } in merge(&text, token, join) {
            match token {
                Some(token) => tokens.push(token),
                None => self.fallback.encode(&text[start..end], tokens),
            }
        }
    }
}

/// The tokens of single bytes, for characters that have none of their own.
pub(super) struct ByteFallback {
    bytes: Vec<Option<u32>>,
    unknown: Option<u32>,
}

impl ByteFallback {
    pub fn new(ids: &HashMap<Box<str>, u32>, unknown: Option<u32>) -> Self {
        let bytes = (0..=u8::MAX).map(|byte| ids.get(&*format!("<0x{byte:02X}>")).copied()).collect();
        Self { bytes, unknown }
    }

    pub fn encode(&self, letter: &str, tokens: &mut Vec<u32>) {
        let bytes: Option<Vec<u32>> = letter.bytes().map(|byte| self.bytes[usize::from(byte)]).collect();
        tokens.extend(bytes.unwrap_or_else(|| Vec::from_iter(self.unknown)));
    }
}

/// The bytes that a token spells. A lone byte is written like `<0x0A>`.
pub(super) fn spell(Token { spelling, .. }: &Token) -> Vec<u8> {
    let byte = spelling.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
    byte.map_or_else(|| spelling.replace(SPACE, " ").into_bytes(), |byte| vec![byte])
}
