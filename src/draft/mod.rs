//! Drafts: guesses at a sequence's next tokens, which a pass checks beside the one that it must compute anyway.
//!
//! They come from the sequence's past (`ngrams`), from its grammar, or from a model (`follower`). Each token has a
//! chance of being right and a cost (`costs`), and a draft is as long as makes tokens come fastest.

mod costs;
mod follower;
mod ngrams;

use std::time::{Duration, Instant};

pub(crate) use self::follower::Follower;
use self::{
    costs::{Bid, Costs},
    ngrams::Ngrams,
};
use crate::{
    Result,
    engine::Opening,
    exec::{Executor, FEW_USES},
    plan::MOST_CHECKED_ROWS,
};

/// What a further row is taken to add to a pass before any has been timed: with the weights at hand, and with some
/// in RAM, where each row of a mixture brings experts of its own.
const ASSUMED_SLOPE: f64 = 0.15;
const ASSUMED_SLOPE_ACROSS_BUS: f64 = 0.5;
/// Beyond this, products take other kernels or a second tile. Several sequences would all pay for one's draft.
const MOST_SHARED_ROWS: usize = 8;
/// The chance of a token whose text a grammar forces. The model may spell it otherwise.
const FORCED_CHANCE: f64 = 0.85;
/// A model's tokens are taken to be right this often at first, with the weight of so many.
const MODEL_PRIOR: [f64; 2] = [0.7 * 3.0, 3.0];
/// What is left of its record after one more of them, and after a pass without any. The second lets it try again.
const MODEL_MEMORY: f64 = 0.95;
const IDLE_MEMORY: f64 = 0.98;

pub(crate) struct Drafts {
    pub follower: Option<Follower>,
    uses_ngrams: bool,
    /// If not, every draft is as long as it can be.
    is_tuned: bool,
    costs: Costs,
    most_rows: usize,
    is_recurrent: bool,
    vocabulary: usize,
}

/// What drafting keeps for one sequence.
pub(crate) struct Guesser {
    ngrams: Ngrams,
    prompt_tokens: usize,
    /// How many of a model's tokens were right, and how many were checked.
    record: [f64; 2],
    is_from_model: bool,
    /// What its grammar makes likely next.
    pub forced: Vec<u32>,
    /// The most that a draft could still be used for.
    pub most_tokens: usize,
}

impl Guesser {
    pub fn new(prompt_tokens: usize) -> Self {
        Self {
            ngrams: Ngrams::new(),
            prompt_tokens,
            record: [0.0; 2],
            is_from_model: false,
            forced: Vec::new(),
            most_tokens: 0,
        }
    }

    /// Hears what became of its last draft, which may have been none.
    pub fn learn(&mut self, drafted: usize, accepted: usize) {
        if !std::mem::take(&mut self.is_from_model) || drafted == 0 {
            self.record = self.record.map(|count| count * IDLE_MEMORY);
            return;
        }
        // Nothing is known of the tokens after a wrong one.
        for index in 0..drafted.min(accepted + 1) {
            let [right, all] = self.record;
            self.record = [MODEL_MEMORY * right + f64::from(index < accepted), MODEL_MEMORY * all + 1.0];
        }
    }

    fn model_chance(&self) -> f64 {
        (self.record[0] + MODEL_PRIOR[0]) / (self.record[1] + MODEL_PRIOR[1])
    }
}

impl Drafts {
    pub fn new(executor: &Executor, follower: Option<Executor>, uses_ngrams: bool, is_tuned: bool) -> Self {
        // One row more, and whole layers would be streamed.
        let most_rows = if executor.streams() { FEW_USES } else { MOST_CHECKED_ROWS };
        Self {
            follower: follower.map(Follower::new),
            uses_ngrams,
            is_tuned,
            costs: Costs::new(if executor.streams() { ASSUMED_SLOPE_ACROSS_BUS } else { ASSUMED_SLOPE }),
            most_rows: most_rows.min(executor.layout.sizes.batch),
            is_recurrent: executor.is_recurrent(),
            vocabulary: executor.vocabulary,
        }
    }

    /// For a pass of decoding that had the devices to itself.
    pub fn observe_pass(&mut self, rows: usize, time: Duration) {
        self.costs.observe_pass(rows, time);
    }

    /// A draft for each opening, for a pass that has so many `rows` without them.
    pub fn propose(
        &mut self,
        openings: &[Opening<'_>],
        guessers: &mut [&mut Guesser],
        rows: usize,
    ) -> Result<Vec<Vec<u32>>> {
        if rows >= self.most_rows {
            return Ok(Vec::new());
        }
        let offers =
            openings.iter().zip(guessers.iter_mut()).map(|(opening, guesser)| self.offer(opening, guesser, rows));
        let (bids, mut drafts): (Vec<Bid>, Vec<Vec<u32>>) = offers.unzip();
        let lengths = self.lengths(openings, &bids, rows);
        let from_model = Vec::from_iter((0..bids.len()).filter(|&index| bids[index].needs_model && lengths[index] > 0));
        if let Some(follower) = self.follower.as_mut().filter(|_| !from_model.is_empty()) {
            let start = Instant::now();
            let wanted = Vec::from_iter(from_model.iter().map(|&index| (&openings[index], lengths[index])));
            for (&index, draft) in from_model.iter().zip(follower.draft(&wanted)?) {
                drafts[index] = draft;
                guessers[index].is_from_model = true;
            }
            let steps = wanted.iter().map(|&(_, count)| count).max().unwrap_or(1);
            self.costs.observe_draft_step(start.elapsed() / steps as u32);
        }
        for (draft, length) in drafts.iter_mut().zip(lengths) {
            draft.truncate(draft.iter().take(length).take_while(|&&token| (token as usize) < self.vocabulary).count());
        }
        Ok(drafts)
    }

    /// The best of a sequence's sources, with its tokens unless a model has yet to give them.
    fn offer(&self, opening: &Opening<'_>, guesser: &mut Guesser, rows: usize) -> (Bid, Vec<u32>) {
        let count = opening.room.min(guesser.most_tokens).min(self.most_rows - rows);
        let offer = |guesses: Vec<(u32, f64)>, needs_model: bool| {
            let chances = guesses.iter().scan(1.0, |all_right, (_, chance)| {
                *all_right *= chance;
                Some(*all_right)
            });
            let replayed_rows = self.is_recurrent.then_some(opening.known_rows);
            (
                Bid { chances: chances.collect(), needs_model, replayed_rows },
                guesses.into_iter().map(|it| it.0).collect(),
            )
        };
        let mut offers =
            vec![offer(guesser.forced.iter().take(count).map(|&token| (token, FORCED_CHANCE)).collect(), false)];
        if self.uses_ngrams {
            offers.push(offer(guesser.ngrams.guess(opening.tokens, guesser.prompt_tokens, count), false));
        }
        if self.follower.as_ref().is_some_and(|follower| follower.can_draft(opening)) {
            offers.push(offer(vec![(0, guesser.model_chance()); count], true));
        }
        let worth = |(bid, _): &(Bid, Vec<u32>)| match self.is_tuned {
            true => {
                let alone = std::slice::from_ref(bid);
                self.costs.rate(alone, &self.costs.lengths(alone, rows, 1, self.most_rows), rows, 1)
            }
            false => bid.chances.len() as f64,
        };
        offers.into_iter().max_by(|a, b| worth(a).total_cmp(&worth(b))).unwrap_or_else(|| offer(Vec::new(), false))
    }

    fn lengths(&self, openings: &[Opening<'_>], bids: &[Bid], rows: usize) -> Vec<usize> {
        if !self.is_tuned {
            let share = (self.most_rows - rows) / bids.len();
            return bids.iter().map(|bid| bid.chances.len().min(share)).collect();
        }
        let sequences = rows - openings.iter().map(|opening| opening.known_rows - 1).sum::<usize>();
        if sequences == 1 {
            return self.costs.lengths(bids, rows, sequences, self.most_rows);
        }
        let lengths = self.costs.lengths(bids, rows, sequences, self.most_rows.min(MOST_SHARED_ROWS));
        // Each mix of lengths is another program to record, so spans of a batch keep to powers of two.
        let rounded = |(opening, length): (&Opening<'_>, usize)| {
            (1usize << (opening.known_rows + length).ilog2()).saturating_sub(opening.known_rows)
        };
        openings.iter().zip(lengths).map(rounded).collect()
    }
}
