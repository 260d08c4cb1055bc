//! Divides whole things among devices, by their shares.

use std::ops::Range;

/// Runs of `count` items in proportion to `shares`, whose sum is above zero.
pub(crate) fn by_shares(count: usize, shares: &[f64]) -> Vec<Range<usize>> {
    let total: f64 = shares.iter().sum();
    let mut start = 0;
    let mut so_far = 0.0;
    let run = |share: &f64| {
        so_far += share;
        let end = (count as f64 * so_far / total).round() as usize;
        std::mem::replace(&mut start, end)..end
    };
    shares.iter().map(run).collect()
}

/// Divides one thing after another by the same shares. What rounding denies a share in one, it gets
/// in a later one.
pub(super) struct Dealer {
    shares: Vec<f64>,
    owed: Vec<f64>,
}

impl Dealer {
    pub fn new(shares: &[f64]) -> Self {
        let total: f64 = shares.iter().sum();
        Self { shares: shares.iter().map(|share| share / total).collect(), owed: vec![0.0; shares.len()] }
    }

    /// Runs of `count` items, cut at multiples of `grain`.
    pub fn deal(&mut self, count: usize, grain: usize) -> Vec<Range<usize>> {
        let grains = count.div_ceil(grain);
        self.owed.iter_mut().zip(&self.shares).for_each(|(owed, share)| *owed += share * grains as f64);
        let runs = by_shares(grains, &Vec::from_iter(self.owed.iter().map(|owed| owed.max(0.0))));
        self.owed.iter_mut().zip(&runs).for_each(|(owed, run)| *owed -= run.len() as f64);
        runs.into_iter().map(|run| count.min(run.start * grain)..count.min(run.end * grain)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_round_to_whole_items() {
        assert_eq!(by_shares(30, &[1.0, 2.0]), [0..10, 10..30]);
        assert_eq!(by_shares(4, &[1.0, 1.0, 1.0]), [0..1, 1..3, 3..4]);
        assert_eq!(by_shares(4, &[0.0, 3.0, 0.0]), [0..0, 0..4, 4..4]);
    }

    #[test]
    fn what_cannot_be_divided_evenly_is_made_up_for_later() {
        let mut dealer = Dealer::new(&[1.0, 1.0]);
        assert_eq!([dealer.deal(24, 8), dealer.deal(24, 8)], [[0..16, 16..24], [0..8, 8..24]]);
        assert_eq!([dealer.deal(5, 8), dealer.deal(5, 8)], [[0..5, 5..5], [0..0, 0..5]]);
    }
}
