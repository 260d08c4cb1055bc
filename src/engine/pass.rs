//! What a scheduler puts into a pass, and what it asks first of whoever drafts.

use std::ops::Range;

use super::RequestId;
use crate::{backend::Batch, cache::Move};

pub(crate) struct Scheduled {
    pub moves: Vec<Move>,
    pub batch: Batch,
    /// For each span.
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub request: RequestId,
    /// Of the tokens that the sequence has.
    pub positions: Range<usize>,
    /// Guesses at those that follow, each with a row after them.
    pub draft: Vec<u32>,
    /// Whether it reaches the end of its sequence, so that the next token is drawn from the last of its positions.
    pub draws: bool,
    /// Whether it is the first span since the sequence got its slot.
    pub starts: bool,
    /// Whether it goes on with a reply, and is no part of a prompt.
    pub is_decoding: bool,
}

impl Entry {
    pub fn rows(&self) -> usize {
        self.positions.len() + self.draft.len()
    }
}

/// A sequence that may have a draft in the next pass.
pub(crate) struct Opening<'a> {
    pub request: RequestId,
    pub tokens: &'a [u32],
    /// How many of them the pass computes in any case.
    pub known_rows: usize,
    /// The longest draft that it has pages for.
    pub room: usize,
    pub slot: usize,
    pub pages: &'a [u32],
}
