//! GGUF's `gpt2` and `gemma4` vocabularies: the bytes or characters of each word, merged in the order of a list
//! of pairs.

use std::collections::HashMap;

use super::{
    byte_level,
    merge::{Merge, Symbol, merge},
    pre_tokenizer::{Alphabet, PreTokenizer, Splitter},
    sentence_piece::{ByteFallback, SPACE},
    vocabulary::{self, Token},
};

pub(super) struct BytePairs {
    ids: HashMap<Box<str>, u32>,
    merges: HashMap<(u32, u32), Merge>,
    splitter: &'static Splitter,
    whole_words: bool,
    /// Only where the alphabet is one of characters.
    fallback: Option<ByteFallback>,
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
        let fallback = (pre.alphabet == Alphabet::Characters).then(|| ByteFallback::new(&ids, None));
        Ok(Self { ids, merges, splitter: pre.splitter(), whole_words: pre.whole_words, fallback })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        for word in self.splitter.words(text) {
            match self.fallback {
                None => self.encode_word(&byte_level::encode(word), self.whole_words, tokens),
                // As in llama.cpp, a run of line ends that is a token skips the merges.
                Some(_) => self.encode_word(&word.replace(' ', SPACE), word.starts_with('\n'), tokens),
            }
        }
    }

    fn encode_word(&self, word: &str, may_stay_whole: bool, tokens: &mut Vec<u32>) {
        let token = |spelling: &str| self.ids.get(spelling).copied();
        let join = |left: Symbol, right: Symbol| self.merges.get(&(left.token?, right.token?)).copied();
        if may_stay_whole && let Some(whole) = token(word) {
            return tokens.push(whole);
        }
        for symbol in merge(word, token, join) {
            match (symbol.token, &self.fallback) {
                (Some(token), _) => tokens.push(token),
                (None, Some(fallback)) => fallback.encode(&word[symbol.start..symbol.end], tokens),
                // Some vocabularies lack a few bytes, which their own tokenizers drop too.
                (None, None) => {}
            }
        }
    }
}
