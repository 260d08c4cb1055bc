//! GGUF's `gpt2` vocabulary: the bytes of each word, merged in the order of a list of pairs.

use std::collections::HashMap;

use super::{
    byte_level,
    merge::{Merge, Symbol, merge},
    pre_tokenizer::{PreTokenizer, Splitter},
    vocabulary::{self, Token},
};

pub(super) struct BytePairs {
    ids: HashMap<Box<str>, u32>,
    merges: HashMap<(u32, u32), Merge>,
    splitter: &'static Splitter,
    whole_words: bool,
}

impl BytePairs {
    /// Each of `pairs` is two spellings with a space between them.
    pub fn new(tokens: &[Token], pairs: &[&str], pre: &PreTokenizer) -> Result<Self, String> {
        let ids = vocabulary::mergeable(tokens);
        let mut merges = HashMap::with_capacity(pairs.len());
        for (pair, rank) in pairs.iter().zip(0..) {
            let (left, right) = pair.split_once(' ').ok_or_else(|| format!("merge {rank} is not a pair"))?;
            if let [Some(&left), Some(&right), Some(&token)] =
                [left, right, &[left, right].concat()].map(|it| ids.get(it))
            {
                merges.entry((left, right)).or_insert(Merge { rank, token });
            }
        }
        Ok(Self { ids, merges, splitter: pre.splitter(), whole_words: pre.whole_words })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        let token = |spelling: &str| self.ids.get(spelling).copied();
        let join = |left: Symbol, right: Symbol| self.merges.get(&(left.token?, right.token?)).copied();
        for word in self.splitter.words(text).into_iter().map(byte_level::encode) {
            match self.whole_words.then(|| token(&word)).flatten() {
                Some(whole) => tokens.push(whole),
                // Some vocabularies lack a few bytes, which their own tokenizers drop too.
                None => tokens.extend(merge(&word, token, join).filter_map(|symbol| symbol.token)),
            }
        }
    }
}
