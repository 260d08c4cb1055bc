//! Guesses from a sequence's own past: what followed its last few tokens before is likely to follow them again.
//!
//! How likely depends on how many tokens match, and on the text. Every token shows whether the guess for it would
//! have been right, so that is learnt without a draft being tried.

use std::collections::HashMap;

/// The shortest match of each class, and how often such a match is taken to go on, until the text shows otherwise.
const CLASSES: [(usize, f64); 6] = [(2, 0.25), (3, 0.35), (4, 0.5), (6, 0.65), (10, 0.8), (18, 0.9)];
const LONGEST_MATCH: usize = 32;
/// So many earlier places with the same last two tokens are compared.
const PLACES: usize = 32;
/// A class starts as if it had been seen so often, and forgets at this rate with each time that it is.
const PRIOR_WEIGHT: f64 = 4.0;
const MEMORY: f64 = 0.97;

pub(super) struct Ngrams {
    /// For each pair of tokens, the latest position that follows it.
    latest: HashMap<[u32; 2], usize>,
    /// For each position, the one before it that follows the same pair.
    earlier: Vec<Option<usize>>,
    /// The match for the tokens that have been read.
    found: Option<Match>,
    /// For each class, how many guesses were right, and how many there were.
    records: [[f64; 2]; CLASSES.len()],
}

#[derive(Clone, Copy)]
struct Match {
    /// The position after it.
    next: usize,
    length: usize,
}

fn class(length: usize) -> usize {
    CLASSES.iter().rposition(|&(shortest, _)| shortest <= length).unwrap_or(0)
}

impl Ngrams {
    pub fn new() -> Self {
        let records = CLASSES.map(|(_, chance)| [chance * PRIOR_WEIGHT, PRIOR_WEIGHT]);
        Self { latest: HashMap::new(), earlier: vec![None], found: None, records }
    }

    /// Up to `count` tokens that may follow, each with its chance if those before it are right. `tokens` only ever
    /// grow, and start with a prompt of this length.
    pub fn guess(&mut self, tokens: &[u32], prompt: usize, count: usize) -> Vec<(u32, f64)> {
        for end in self.earlier.len()..=tokens.len() {
            self.read(&tokens[..end], prompt);
        }
        let Some(Match { next, length }) = self.found else { return Vec::new() };
        // A match that runs into the present repeats.
        let guesses = tokens[next..].iter().cycle().zip(length..).map(|(&token, length)| {
            let [right, all] = self.records[class(length)];
            (token, right / all)
        });
        guesses.take(count).collect()
    }

    /// Takes in the last of `tokens`.
    fn read(&mut self, tokens: &[u32], prompt: usize) {
        let end = tokens.len();
        self.earlier.push(tokens.last_chunk().and_then(|&pair| self.latest.insert(pair, end)));
        // How a prompt repeats itself says little about the reply.
        if end < prompt {
            return;
        }
        let went_on = self.found.and_then(|Match { next, length }| {
            let is_right = tokens[next] == tokens[end - 1];
            let [right, all] = &mut self.records[class(length)];
            *right = MEMORY * *right + f64::from(is_right);
            *all = MEMORY * *all + 1.0;
            is_right.then_some(Match { next: next + 1, length: length + 1 })
        });
        self.found = went_on.or_else(|| self.search(tokens));
    }

    /// The longest match, and of those the latest.
    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let places = std::iter::successors(self.earlier[tokens.len()], |&place| self.earlier[place]);
        let matches = places.take(PLACES).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            Match { next, length: pairs.take_while(|(a, b)| a == b).count() }
        });
        matches.max_by_key(|it| (it.length, it.next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guessed(tokens: &[u32], count: usize) -> Vec<u32> {
        Ngrams::new().guess(tokens, tokens.len(), count).into_iter().map(|(token, _)| token).collect()
    }

    #[test]
    fn the_longest_match_is_continued_and_of_equals_the_latest() {
        assert_eq!(guessed(&[1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3], 2), [7, 8]);
        assert_eq!(guessed(&[2, 3, 7, 2, 3, 9, 1, 2, 3], 2), [9, 1]);
        assert_eq!(guessed(&[4, 5, 4, 5], 5), [4, 5, 4, 5, 4]);
        assert_eq!(guessed(&[1, 2, 3, 2], 2), [0; 0]);
    }

    #[test]
    fn chances_follow_what_the_reply_has_shown() {
        let chance = |reply: Vec<u32>| {
            let tokens = [Vec::from_iter(0..200), reply].concat();
            Ngrams::new().guess(&tokens, 200, 1)[0].1
        };
        assert!(chance(Vec::from_iter(0..100)) > 0.97);
        // Pairs of the prompt, which never go on as they did there.
        assert!(chance(Vec::from_iter((0..40).flat_map(|pair| [4 * pair, 4 * pair + 1]))) < 0.05);
    }
}
