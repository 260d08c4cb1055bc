//! Divides a sequence into consecutive runs.

use std::ops::Range;

pub(super) struct Bin {
    pub capacity: f64,
    pub speed: f64,
    /// If any bin is elastic, the others fill up to their capacity, and it takes only what is left.
    pub elastic: bool,
}

/// What each bin may hold at the lowest level that is `enough`. As the level rises, bins fill by their
/// speeds until they are full, and once all are, they overflow by their capacities.
fn limits(bins: &[Bin], enough: impl Fn(&[f64]) -> bool) -> Vec<f64> {
    let all_full = bins.iter().map(|bin| bin.capacity / bin.speed).fold(f64::MIN_POSITIVE, f64::max);
    let any_elastic = bins.iter().any(|bin| bin.elastic);
    let at = |level: f64| {
        Vec::from_iter(bins.iter().map(|bin| match (any_elastic, bin.elastic) {
            (true, false) => bin.capacity,
            _ => (level * all_full * bin.speed).min(bin.capacity).max(level * bin.capacity),
        }))
    };
    // A search by exponent, since a model may be any fraction or multiple of the capacity.
    let mut low = -64.0;
    let mut high = 64.0;
    for _ in 0..32 {
        let middle: f64 = (low + high) / 2.0;
        *if enough(&at(middle.exp2())) { &mut high } else { &mut low } = middle;
    }
    at(high.exp2())
}

/// Each bin's part of a whole of size one.
pub(super) fn fractions(bins: &[Bin]) -> Vec<f64> {
    limits(bins, |limits| limits.iter().sum::<f64>() >= 1.0)
}

/// Each bin's run of `count` items. `bytes` is what a run takes in a bin.
pub(super) fn by_capacity(
    count: usize,
    bins: &[Bin],
    bytes: impl Fn(usize, Range<usize>) -> usize,
) -> Vec<Range<usize>> {
    let fill = |limits: &[f64]| -> Vec<Range<usize>> {
        let mut start = 0;
        let run = |(bin, &limit): (usize, &f64)| {
            let ends = Vec::from_iter(start + 1..=count);
            let end = start + ends.partition_point(|&end| bytes(bin, start..end) as f64 <= limit);
            std::mem::replace(&mut start, end)..end
        };
        limits.iter().enumerate().map(run).collect()
    };
    let mut runs = fill(&limits(bins, |limits| fill(limits).last().is_some_and(|run| run.end == count)));
    // Bins of no capacity take nothing at any level.
    runs.last_mut().into_iter().for_each(|run| run.end = count);
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tight_fit_is_found_where_proportions_would_miss_it() {
        let sizes = [50, 10, 10, 10, 10, 10];
        let bytes = |_, run: Range<usize>| sizes[run].iter().sum();
        let bins = |capacities: [f64; 2]| capacities.map(|capacity| Bin { capacity, speed: capacity, elastic: false });
        assert_eq!(by_capacity(6, &bins([50.0, 50.0]), bytes), [0..1, 1..6]);
        assert_eq!(by_capacity(6, &bins([8.0, 2.0]), bytes), [0..4, 4..6]);
        assert_eq!(by_capacity(6, &bins([0.0, 0.0]), bytes), [0..0, 0..6]);
        let [large, small] = bins([1000.0, 35.0]);
        assert_eq!(by_capacity(6, &[Bin { elastic: true, ..large }, small], bytes), [0..3, 3..6]);
    }

    #[test]
    fn shares_follow_speed_as_far_as_memory_allows() {
        for (capacities, expected) in [([100.0, 100.0], 30), ([25.0, 100.0], 25), ([5.0, 15.0], 10)] {
            let bins = [0, 1].map(|i| Bin { capacity: capacities[i], speed: [3.0, 1.0][i], elastic: false });
            assert_eq!(by_capacity(40, &bins, |_, run| run.len()), [0..expected, expected..40]);
        }
    }
}
