//! A model that drafts, kept in step with the one that it drafts for.
//!
//! It has no cache of prefixes of its own. Its executor has as many pages and slots as the other's, and is given the
//! same moves and the same spans, after the other has had them. So whatever one can reuse, the other can too.
//!
//! Tokens wait here until a draft is wanted or their page is full. A reply without drafts thus costs a step a page.

use std::ops::Range;

use crate::{
    Result,
    backend::{Batch, Span},
    cache::Move,
    engine::{Entry, Opening},
    exec::{Executor, Pass, Wanted},
    plan::PAGE_ROWS,
};

pub(crate) struct Follower {
    pub executor: Executor,
    /// By slot.
    tracks: Vec<Track>,
    /// To be carried out before its next pass.
    moves: Vec<Move>,
}

/// How far it is in one sequence.
#[derive(Clone, Default)]
struct Track {
    /// The positions that it has computed, and those that the other model has.
    computed: usize,
    followed: usize,
    /// The tokens that it has yet to compute.
    tokens: Vec<u32>,
    /// For a prediction block, its input for each position from the first of those, up to `followed`.
    states: Vec<f32>,
    pages: Vec<u32>,
}

/// What a step leaves for the next token of one draft.
struct Guess {
    token: u32,
    state: Vec<f32>,
}

impl Follower {
    pub fn new(executor: Executor) -> Self {
        Self { tracks: vec![Track::default(); executor.layout.slots], executor, moves: Vec::new() }
    }

    /// Whether it is a prediction block, which takes the other model's hidden states.
    pub fn needs_states(&self) -> bool {
        self.executor.input_width.is_some()
    }

    fn width(&self) -> usize {
        self.executor.input_width.unwrap_or(0)
    }

    /// Hears of a pass that the other model has finished: how much of each draft was right, and every row's state.
    pub fn follow(
        &mut self,
        moves: &[Move],
        batch: &Batch,
        entries: &[Entry],
        accepted: &[usize],
        states: &[f32],
    ) -> Result<()> {
        // It goes back by checkpoints of its own.
        self.moves.extend(moves.iter().filter(|it| !matches!(it, Move::Checkpoint(_) | Move::Rollback(_))));
        let width = self.width();
        let mut first_row = 0;
        let mut due = Vec::new();
        for ((span, entry), accepted) in batch.spans.iter().zip(entries).zip(accepted) {
            let track = &mut self.tracks[span.slot];
            if entry.starts {
                // The state before a reused prefix's end is gone. That blurs one row of many.
                *track = Track {
                    computed: span.position,
                    followed: span.position,
                    states: vec![0.0; width],
                    ..Track::default()
                };
            }
            let before = track.followed;
            for position in track.followed.max(span.position)..entry.positions.end + accepted {
                let row = first_row + position - span.position;
                track.tokens.extend((position >= track.computed).then_some(batch.tokens[row]));
                track.states.extend(&states[row * width..][..width]);
                track.followed = position + 1;
            }
            track.pages.clone_from(&span.pages);
            // A full page may be shared or saved at any time.
            due.extend((track.followed / PAGE_ROWS > before / PAGE_ROWS).then_some(span.slot));
            first_row += span.rows;
        }
        self.catch_up(&due, 0)
    }

    /// A prediction block knows no state for a token that a grammar has forced.
    pub fn can_draft(&self, opening: &Opening<'_>) -> bool {
        let track = &self.tracks[opening.slot];
        track.computed < opening.tokens.len() && (!self.needs_states() || track.followed + 1 == opening.tokens.len())
    }

    /// So many tokens for each opening, each time its likeliest.
    pub fn draft(&mut self, wanted: &[(&Opening<'_>, usize)]) -> Result<Vec<Vec<u32>>> {
        let slots = Vec::from_iter(wanted.iter().map(|(opening, _)| opening.slot));
        for (opening, _) in wanted {
            let track = &mut self.tracks[opening.slot];
            track.tokens = opening.tokens[track.computed..].to_vec();
            track.pages = opening.pages.to_vec();
        }
        if slots.iter().map(|&slot| self.tracks[slot].tokens.len()).sum::<usize>() > self.executor.layout.sizes.batch {
            self.catch_up(&slots, 1)?;
        }
        let mut pass = self.new_pass();
        slots.iter().for_each(|&slot| self.take_rows(slot, self.tracks[slot].tokens.len(), &mut pass));
        let mut guesses = self.guess(pass)?;
        let mut drafts = Vec::from_iter(guesses.iter().map(|guess| vec![guess.token]));

        // What follows is computed again once it is certain, so the tracks stay where they are.
        let mut going = Vec::from_iter(0..wanted.len());
        let rolled_back = Vec::from_iter(wanted.iter().filter(|(_, count)| *count > 1 && self.executor.is_recurrent()));
        self.moves.extend(rolled_back.iter().map(|(opening, _)| Move::Checkpoint(opening.slot)));
        for length in 1..wanted.iter().map(|&(_, count)| count).max().unwrap_or(0) {
            (going, guesses) = going.into_iter().zip(guesses).filter(|&(index, _)| wanted[index].1 > length).unzip();
            let mut pass = self.new_pass();
            for (&index, Guess { token, state }) in going.iter().zip(&guesses) {
                let Opening { tokens, slot, pages, .. } = *wanted[index].0;
                pass.batch.tokens.push(*token);
                pass.batch.spans.push(Span {
                    position: tokens.len() + length - 1,
                    rows: 1,
                    pages: pages.to_vec(),
                    slot,
                });
                pass.input.extend(state);
            }
            guesses = self.guess(pass)?;
            going.iter().zip(&guesses).for_each(|(&index, guess)| drafts[index].push(guess.token));
        }
        self.moves.extend(rolled_back.iter().map(|(opening, _)| Move::Rollback(opening.slot)));
        Ok(drafts)
    }

    /// After an error. Every sequence then starts again.
    pub fn abandon(&mut self) {
        self.executor.abandon();
        self.moves.clear();
    }

    /// Computes all but the last `left` of the waiting tokens of these slots.
    fn catch_up(&mut self, slots: &[usize], left: usize) -> Result<()> {
        while slots.iter().any(|&slot| self.tracks[slot].tokens.len() > left) {
            let mut pass = self.new_pass();
            for &slot in slots {
                let room = self.executor.layout.sizes.batch - pass.batch.tokens.len();
                self.take_rows(slot, self.tracks[slot].tokens.len().saturating_sub(left).min(room), &mut pass);
            }
            self.executor.submit(pass)?;
            self.executor.finish()?;
            self.executor.wait()?;
        }
        Ok(())
    }

    fn new_pass(&mut self) -> Pass {
        Pass::new(std::mem::take(&mut self.moves), Batch::default(), Wanted::NoRow)
    }

    fn take_rows(&mut self, slot: usize, rows: usize, pass: &mut Pass) {
        if rows == 0 {
            return;
        }
        let width = self.width();
        let vocabulary = self.executor.vocabulary as u32;
        let track = &mut self.tracks[slot];
        // The other model's vocabulary may have more padding.
        pass.batch.tokens.extend(track.tokens.drain(..rows).map(|token| token.min(vocabulary - 1)));
        pass.batch.spans.push(Span { position: track.computed, rows, pages: track.pages.clone(), slot });
        pass.input.extend(track.states.drain(..rows * width));
        track.computed += rows;
    }

    /// For the last row of each span.
    fn guess(&mut self, pass: Pass) -> Result<Vec<Guess>> {
        let span_rows = Vec::from_iter(pass.batch.spans.iter().map(|span| span.rows));
        self.executor
            .submit(Pass { wanted: if span_rows.len() == 1 { Wanted::LastRow } else { Wanted::AllRows }, ..pass })?;
        let last_row = self.executor.finish()?;
        let rows = Vec::from_iter((1..=span_rows.len()).map(|next| last_row - span_rows[next..].iter().sum::<usize>()));
        let together = self.executor.layout.sizes.logit_rows;
        let mut guesses = Vec::new();
        for run in rows.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(together)) {
            guesses.extend(self.read(run[0]..run[0] + run.len())?);
        }
        Ok(guesses)
    }

    fn read(&mut self, rows: Range<usize>) -> Result<Vec<Guess>> {
        let width = self.width();
        let mut best = Vec::new();
        self.executor.logits(rows.clone(), Some(1), &mut best)?;
        let states = if self.needs_states() { self.executor.hidden_states(rows)? } else { Vec::new() };
        let guess = |(row, &[_, token]): (usize, &[f32; 2])| Guess {
            token: token as u32,
            state: states[row * width..][..width].to_vec(),
        };
        Ok(best.as_chunks().0.iter().enumerate().map(guess).collect())
    }
}
