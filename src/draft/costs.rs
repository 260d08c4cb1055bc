//! How long passes take by their rows, as measured, and from that how long drafts should be.

use std::time::Duration;

use crate::plan::MOST_CHECKED_ROWS;

/// A measurement moves an estimate by this power of their ratio, and counts as off by this factor at most.
const RECENCY: f64 = 0.15;
const LARGEST_SURPRISE: f64 = 1.5;
/// With each pass, what is known of other lengths fades by this much, so that one that was unlucky is tried again.
const FADING: f64 = 0.001;
/// Drafts must promise this much more than none do.
const CLEAR_GAIN: f64 = 1.03;

/// All costs are in units of a pass of one row, which grows with the context while they change little.
pub(super) struct Costs {
    /// Seconds.
    unit: Option<f64>,
    /// By rows.
    passes: [Estimate; MOST_CHECKED_ROWS + 1],
    /// What each further row is taken to add, until some have been timed.
    assumed_slope: f64,
    /// One token of a model that drafts.
    draft_step: Estimate,
}

#[derive(Clone, Copy, Default)]
struct Estimate {
    cost: f64,
    samples: usize,
}

impl Estimate {
    /// The first sample has the compiling of kernels in it, and is left out.
    fn is_known(&self) -> bool {
        self.samples > 1
    }

    /// Returns the factor by which the `unit` should change too.
    fn observe(&mut self, cost: f64, expected: f64) -> f64 {
        self.samples += 1;
        let surprise = (cost / expected).clamp(LARGEST_SURPRISE.recip(), LARGEST_SURPRISE);
        match self.samples {
            ..=2 => self.cost = cost.min(expected * LARGEST_SURPRISE.powi(2)),
            3..=5 => self.cost = expected * surprise.sqrt(),
            _ => {
                self.cost = expected * surprise.powf(RECENCY / 2.0);
                return surprise.powf(RECENCY / 2.0);
            }
        }
        1.0
    }
}

/// One sequence's offer.
pub(super) struct Bid {
    /// For each token, the chance that it is right, with all before it.
    pub chances: Vec<f64>,
    /// Whether each token takes a step of a model.
    pub needs_model: bool,
    /// The rows that are computed again if any token is wrong, beside those that are right. `None` if none is.
    pub replayed_rows: Option<usize>,
}

impl Costs {
    pub fn new(assumed_slope: f64) -> Self {
        let draft_step = Estimate { cost: 0.15, samples: 0 };
        Self { unit: None, passes: Default::default(), assumed_slope, draft_step }
    }

    /// Rows that have not been timed go by the nearest that have.
    fn of_pass(&self, rows: usize) -> f64 {
        let known = (2..=MOST_CHECKED_ROWS).filter(|&it| self.passes[it].is_known());
        let nearest = known.min_by_key(|it| it.abs_diff(rows));
        let slope = nearest.map_or(self.assumed_slope, |it| (self.passes[it].cost - 1.0).max(0.0) / (it - 1) as f64);
        1.0 + slope * (rows - 1) as f64
    }

    pub fn observe_pass(&mut self, rows: usize, time: Duration) {
        if rows > MOST_CHECKED_ROWS {
            return;
        }
        let expected = self.of_pass(rows);
        let seconds = time.as_secs_f64().max(1e-9);
        let Some(unit) = &mut self.unit else {
            self.unit = (self.passes[rows].samples > 0).then_some(seconds / expected);
            self.passes[rows].samples = 1;
            return;
        };
        *unit *= match rows {
            // A pass is only ever slowed down, so a faster one is believed at once.
            1 => (seconds / *unit).min((seconds / *unit).min(LARGEST_SURPRISE).powf(RECENCY)),
            _ => self.passes[rows].observe(seconds / *unit, expected),
        };
        for (rows, estimate) in self.passes.iter_mut().enumerate().skip(2) {
            let assumed = 1.0 + self.assumed_slope * (rows - 1) as f64;
            estimate.cost -= FADING * (estimate.cost - assumed).max(0.0);
        }
    }

    pub fn observe_draft_step(&mut self, time: Duration) {
        let Some(unit) = self.unit else { return };
        let cost = time.as_secs_f64() / unit;
        let Estimate { cost: mean, samples } = &mut self.draft_step;
        *samples += 1;
        *mean = match samples {
            1 => *mean,
            2 => cost.min(1.0),
            _ => *mean + RECENCY * (cost.min(2.0 * *mean) - *mean),
        };
    }

    /// How many tokens of each bid give the most tokens a second. Without them the pass has these `rows`, and gives
    /// so many `tokens`.
    pub fn lengths(&self, bids: &[Bid], rows: usize, tokens: usize, most_rows: usize) -> Vec<usize> {
        let mut lengths = vec![0; bids.len()];
        let mut best = lengths.clone();
        let mut best_rate = CLEAR_GAIN * self.rate(bids, &lengths, rows, tokens);
        for _ in rows..most_rows {
            let next = |index: usize| Some((index, *bids[index].chances.get(lengths[index])?));
            let Some((index, _)) = (0..bids.len()).filter_map(next).max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            lengths[index] += 1;
            let rate = self.rate(bids, &lengths, rows, tokens);
            if rate > best_rate {
                best.clone_from(&lengths);
                best_rate = rate;
            }
        }
        best
    }

    /// Expected tokens for each unit of time.
    pub fn rate(&self, bids: &[Bid], lengths: &[usize], rows: usize, tokens: usize) -> f64 {
        let all_rows = rows + lengths.iter().sum::<usize>();
        let mut tokens = tokens as f64;
        let mut cost = self.of_pass(all_rows);
        let a_row = (self.of_pass(all_rows.max(2)) - 1.0) / (all_rows.max(2) - 1) as f64;
        let mut draft_steps = 0;
        for (bid, &length) in bids.iter().zip(lengths).filter(|(_, length)| **length > 0) {
            let accepted: f64 = bid.chances[..length].iter().sum();
            let all_right = bid.chances[length - 1];
            tokens += accepted;
            cost += bid
                .replayed_rows
                .map_or(0.0, |known| a_row * ((1.0 - all_right) * known as f64 + accepted - all_right * length as f64));
            // The sequences share the model's steps.
            draft_steps = draft_steps.max(if bid.needs_model { length } else { 0 });
        }
        tokens / (cost + draft_steps as f64 * self.draft_step.cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bid(chance: f64, needs_model: bool) -> Bid {
        Bid { chances: (1..16).map(|count| chance.powi(count)).collect(), needs_model, replayed_rows: None }
    }

    /// The length that it settles on, where each further row adds `slope` to a pass.
    fn settled(slope: f64, chance: f64) -> usize {
        let mut costs = Costs::new(0.1);
        let mut length = 0;
        for pass in 0..200 {
            // The context grows, and the first pass compiles.
            let unit = if pass == 0 { 1.0 } else { 0.01 * (1.0 + f64::from(pass) / 400.0) };
            costs.observe_pass(1 + length, Duration::from_secs_f64(unit * (1.0 + slope * length as f64)));
            length = if pass < 4 { 0 } else { costs.lengths(&[bid(chance, false)], 1, 1, 16)[0] };
        }
        length
    }

    #[test]
    fn drafts_are_as_long_as_measured_costs_and_chances_make_worth_while() {
        assert_eq!(settled(0.02, 0.98), 15);
        assert!((2..=5).contains(&settled(0.1, 0.7)), "{}", settled(0.1, 0.7));
        assert_eq!(settled(0.6, 0.4), 0);
        assert_eq!(settled(0.1, 0.05), 0);
    }

    #[test]
    fn rows_go_to_the_likelier_draft_and_none_to_a_full_batch() {
        let costs = Costs::new(0.02);
        assert_eq!(costs.lengths(&[bid(0.2, false), bid(0.99, false)], 2, 2, 8), [0, 6]);
        assert_eq!(costs.lengths(&[bid(0.99, false)], 16, 16, 16), [0]);
    }

    #[test]
    fn a_models_steps_and_a_replay_shorten_a_draft() {
        let costs = Costs::new(0.1);
        let length = |bid: Bid| costs.lengths(&[bid], 1, 1, 16)[0];
        let free = length(bid(0.8, false));
        assert!(length(bid(0.8, true)) < free && length(Bid { replayed_rows: Some(1), ..bid(0.8, false) }) < free);
    }
}
