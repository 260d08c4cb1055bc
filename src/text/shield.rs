//! Keeps a user's text from being read as control tokens.
//!
//! The first character of each control token's spelling is written in characters that Unicode
//! reserves for internal use. The encoders restore it once they have found the real control tokens.

use std::{collections::BTreeSet, iter, ops::Bound};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value as Json;

use super::vocabulary::{self, Kind, Token};

/// This and the next fifteen are the hexadecimal digits of a hidden character.
const ZERO: u32 = 0xfde0;
const DIGITS: usize = 6;

pub(super) struct Shield {
    finder: AhoCorasick,
    controls: BTreeSet<String>,
    longest: usize,
}

impl Shield {
    pub fn new(tokens: &[Token]) -> Result<Self, String> {
        let controls = tokens.iter().filter(|token| token.kind == Kind::Control);
        let controls = BTreeSet::from_iter(controls.map(|token| token.spelling.clone()));
        Ok(Self {
            finder: vocabulary::finder(controls.iter(), MatchKind::LeftmostFirst)?,
            longest: controls.iter().map(String::len).max().unwrap_or(0),
            controls,
        })
    }

    /// `text` without any control token, nor the start of one that the next text could complete.
    pub fn hide(&self, text: &str) -> String {
        let mut starts = BTreeSet::new();
        // Spellings may overlap, so each search resumes just after the start of the last find.
        let mut from = 0;
        while let Some(found) = self.finder.find(&text.as_bytes()[from..]) {
            starts.insert(from + found.start());
            from += found.start() + 1;
        }
        // Templates often trim a message.
        for text in [text, text.trim_end()] {
            let tails = text.char_indices().rev().take(self.longest).map(|(at, _)| at);
            starts.extend(tails.filter(|&at| self.begins_control(&text[at..])));
        }
        rewrite(text, |at| starts.contains(&at))
    }

    /// Hides every string and key. Some templates put a key in angle brackets, which must not complete a
    /// control token either.
    pub fn hide_json(&self, value: &Json) -> Json {
        match value {
            Json::String(text) => self.hide_word(text).into(),
            Json::Array(items) => items.iter().map(|item| self.hide_json(item)).collect(),
            Json::Object(map) => map.iter().map(|(key, value)| (self.hide_word(key), self.hide_json(value))).collect(),
            Json::Null | Json::Bool(_) | Json::Number(_) => value.clone(),
        }
    }

    pub fn hide_word(&self, word: &str) -> String {
        let completes = |open: &&str| {
            let tag = format!("{open}{word}>");
            self.finder.find(&tag).is_some_and(|found| found.start() == 0)
        };
        match word.chars().next() {
            Some(first) if ["<", "</"].iter().any(completes) => {
                let (first, rest) = word.split_at(first.len_utf8());
                rewrite(first, |_| true) + &self.hide(rest)
            }
            _ => self.hide(word),
        }
    }

    fn begins_control(&self, text: &str) -> bool {
        let mut from_text = self.controls.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        from_text.next().is_some_and(|control| control.starts_with(text))
    }
}

/// `text` as the encoders take it, with its control tokens in plain view.
pub(super) fn hide_nothing(text: &str) -> String {
    rewrite(text, |_| false)
}

/// The original characters, each with the number of characters that stood for it.
pub(super) fn reveal(text: &str) -> impl Iterator<Item = (char, usize)> {
    let mut letters = text.chars();
    iter::from_fn(move || {
        let mut ahead = letters.clone();
        match (0..DIGITS).try_fold(0, |code, _| Some(code << 4 | digit(ahead.next()?)?)).and_then(char::from_u32) {
            Some(hidden) => {
                letters = ahead;
                Some((hidden, DIGITS))
            }
            None => Some((letters.next()?, 1)),
        }
    })
}

/// Digits in the text itself are always hidden, so that they come back as they were.
fn rewrite(text: &str, is_hidden: impl Fn(usize) -> bool) -> String {
    let mut rewritten = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        if is_hidden(at) || digit(letter).is_some() {
            let digits = (0..DIGITS).rev().map(|place| u32::from(letter) >> (4 * place) & 15);
            rewritten.extend(digits.filter_map(|digit| char::from_u32(ZERO + digit)));
        } else {
            rewritten.push(letter);
        }
    }
    rewritten
}

fn digit(letter: char) -> Option<u32> {
    u32::from(letter).checked_sub(ZERO).filter(|&digit| digit < 16)
}
