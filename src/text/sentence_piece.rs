//! GGUF's `llama` vocabulary: SentencePiece, which merges pairs by the score of their result.

use std::collections::HashMap;

use super::{
    merge::{Merge, Symbol, merge},
    vocabulary::{self, Token},
};

/// Stands for a space.
const SPACE: &str = "▁";

pub(super) struct SentencePiece {
    ids: HashMap<Box<str>, u32>,
    /// By token: how many have a higher score.
    ranks: Vec<u32>,
    /// For characters that have no token.
    bytes: Vec<Option<u32>>,
    unknown: Option<u32>,
    space_prefix: bool,
}

impl SentencePiece {
    /// `scores` has one for each token.
    pub fn new(tokens: &[Token], scores: &[f64], unknown: Option<u32>, space_prefix: bool) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_unstable_by(|a, b| b.total_cmp(a));
        let ranks = scores.iter().map(|score| sorted.partition_point(|other| other > score) as u32).collect();
        let ids = vocabulary::mergeable(tokens);
        let bytes = (0..=u8::MAX).map(|byte| ids.get(&*format!("<0x{byte:02X}>")).copied()).collect();
        Self { ids, ranks, bytes, unknown, space_prefix }
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = [if self.space_prefix { SPACE } else { "" }, &text.replace(' ', SPACE)].concat();
        let token = |spelling: &str| self.ids.get(spelling).copied();
        let join = |left: Symbol, right: Symbol| {
            token(&text[left.start..right.end]).map(|token| Merge { rank: self.ranks[token as usize], token })
        };
        for Symbol { start, end, token } in merge(&text, token, join) {
            let bytes = || text[start..end].bytes().map(|byte| self.bytes[usize::from(byte)]).collect();
            match token {
                Some(token) => tokens.push(token),
                None => tokens.extend(Option::unwrap_or_else(bytes(), || Vec::from_iter(self.unknown))),
            }
        }
    }
}

/// The bytes that a token spells. A lone byte is written like `<0x0A>`.
pub(super) fn spell(Token { spelling, .. }: &Token) -> Vec<u8> {
    let byte = spelling.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
    byte.map_or_else(|| spelling.replace(SPACE, " ").into_bytes(), |byte| vec![byte])
}
