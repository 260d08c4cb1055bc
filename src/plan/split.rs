//! Divides a sequence into consecutive runs.

use std::ops::Range;

/// Runs of `count` items in proportion to `shares`, whose sum is above zero.
pub(super) fn by_shares(count: usize, shares: &[f64]) -> Vec<Range<usize>> {
    let total: f64 = shares.iter().sum();
    let (mut start, mut so_far) = (0, 0.0);
    let run = |share: &f64| {
        so_far += share;
        let end = (count as f64 * so_far / total).round() as usize;
        std::mem::replace(&mut start, end)..end
    };
    shares.iter().map(run).collect()
}

/// Runs of `count` items that fill the fullest bin as little as possible, relative to its capacity.
/// `bytes` is what a run takes in a bin.
///
/// If any bin is `elastic`, the others fill up to their capacity, and it takes only what is left.
pub(super) fn by_capacity(
    count: usize,
    capacities: &[usize],
    elastic: &[bool],
    bytes: impl Fn(usize, Range<usize>) -> usize,
) -> Vec<Range<usize>> {
    let fill = |level: f64| -> Vec<Range<usize>> {
        let mut start = 0;
        let run = |(bin, &capacity): (usize, &usize)| {
            let level = if elastic.contains(&true) && !elastic[bin] { 1.0 } else { level };
            let ends = Vec::from_iter(start + 1..=count);
            let end = start + ends.partition_point(|&end| bytes(bin, start..end) as f64 <= level * capacity as f64);
            std::mem::replace(&mut start, end)..end
        };
        capacities.iter().enumerate().map(run).collect()
    };
    // A search by exponent, since a model may be any fraction or multiple of the capacity.
    let (mut low, mut high) = (-64.0, 64.0);
    for _ in 0..32 {
        let middle: f64 = (low + high) / 2.0;
        if fill(middle.exp2()).last().is_some_and(|run| run.end == count) {
            high = middle;
        } else {
            low = middle;
        }
    }
    let mut runs = fill(high.exp2());
    // Bins of no capacity take nothing at any level.
    runs.last_mut().into_iter().for_each(|run| run.end = count);
    runs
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
    fn a_tight_fit_is_found_where_proportions_would_miss_it() {
        let sizes = [50, 10, 10, 10, 10, 10];
        let bytes = |_, run: Range<usize>| sizes[run].iter().sum();
        assert_eq!(by_capacity(6, &[50, 50], &[false; 2], bytes), [0..1, 1..6]);
        assert_eq!(by_capacity(6, &[8, 2], &[false; 2], bytes), [0..4, 4..6]);
        assert_eq!(by_capacity(6, &[0, 0], &[false; 2], bytes), [0..0, 0..6]);
        assert_eq!(by_capacity(6, &[1000, 35], &[true, false], bytes), [0..3, 3..6]);
    }
}
