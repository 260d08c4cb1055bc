//! Divides the layers among the devices of a split by layers.

use std::ops::Range;

use super::{
    DevicePlacement, Sizes,
    estimate::{Kind, MemoryEstimate},
    split,
};
use crate::network::by_shares;

pub(super) struct Division<'a> {
    /// Of the devices, in order.
    pub estimates: Vec<&'a MemoryEstimate<'a>>,
    /// Without them layers are shared by memory alone.
    pub speeds: Option<Vec<f64>>,
    /// The layers at which a device's run may start or end.
    pub cuts: &'a [usize],
    pub sizes: Sizes,
    /// How many layers may have their weights on the devices.
    pub kept_layers: Option<usize>,
}

/// The layer at which each device's run ends, and what that comes to.
struct Attempt {
    ends: Vec<usize>,
    placements: Vec<DevicePlacement>,
    /// The bytes that every token reads and that do not fit, and then the same with the tables.
    shortfall: [usize; 2],
}

impl Division<'_> {
    /// The placements of the devices that get layers, which may overflow them.
    pub fn place(&self, shares: Option<&[f32]>) -> Vec<DevicePlacement> {
        if let Some(shares) = shares {
            let shares = Vec::from_iter(shares.iter().map(|&share| f64::from(share)));
            return self.attempt(by_shares(self.layers(), &shares).into_iter().map(|run| run.end)).placements;
        }
        if self.estimates.len() == 1 {
            return self.attempt([self.layers()]).placements;
        }
        let mut best = self.by_capacity(Kind::Table);
        if best.shortfall[0] == 0 {
            return best.placements;
        }
        // A table leaves its device first, and that device then has room for more layers.
        best = std::cmp::min_by_key(best, self.by_capacity(Kind::Experts), |attempt| attempt.shortfall);
        // The first weight that leaves a device costs it room for streams too, which no proportion foresees.
        while let Some(better) = self.neighbours(&best).find(|it| it.shortfall[0] == 0 && it.shortfall < best.shortfall)
        {
            best = better;
        }
        best.placements
    }

    fn layers(&self) -> usize {
        self.estimates[0].network.layers()
    }

    /// The embedding goes with the first layer, and the head with the last.
    fn sections(&self, Range { start, end }: Range<usize>) -> Range<usize> {
        if start >= end { 0..0 } else { start + usize::from(start > 0)..end + 1 + usize::from(end == self.layers()) }
    }

    /// Counts the weights up to the `last` kind.
    fn by_capacity(&self, last: Kind) -> Attempt {
        let bins = self.estimates.iter().enumerate().map(|(index, estimate)| {
            let capacity = estimate.budget.bytes as f64;
            let speed = self.speeds.as_ref().map_or(capacity, |speeds| speeds[index]);
            split::Bin { capacity, speed, elastic: estimate.limits().unified_memory }
        });
        let bytes = |bin: usize, run: Range<usize>| self.estimates[bin].demand(self.sections(run), self.sizes, last);
        self.attempt(split::by_capacity(self.layers(), &Vec::from_iter(bins), bytes).into_iter().map(|run| run.end))
    }

    /// With one border moved by one layer.
    fn neighbours(&self, attempt: &Attempt) -> impl Iterator<Item = Attempt> + use<'_> {
        let mut moved = Vec::new();
        for (border, step) in (0..attempt.ends.len() - 1).flat_map(|border| [(border, -1), (border, 1)]) {
            let mut ends = attempt.ends.clone();
            ends[border] = ends[border].saturating_add_signed(step);
            moved.extend(ends.is_sorted().then_some(ends));
        }
        moved.into_iter().map(|ends| self.attempt(ends))
    }

    fn attempt(&self, ends: impl IntoIterator<Item = usize>) -> Attempt {
        // Layers that share a cache stay together.
        let cut_near = |layer: usize| self.cuts.iter().copied().min_by_key(|cut| cut.abs_diff(layer)).unwrap_or(layer);
        let ends = Vec::from_iter(ends.into_iter().map(cut_near));
        let runs = Vec::from_iter([0].iter().chain(&ends).zip(&ends).map(|(&start, &end)| start..end));
        // Each device keeps its share of the layers that the options allow, so that all VRAM is used.
        let counts = Vec::from_iter(runs.iter().map(|run| run.len() as f64));
        let kept = self.kept_layers.map(|kept| by_shares(kept, &counts));
        let mut attempt = Attempt { ends, placements: Vec::new(), shortfall: [0; 2] };
        for (index, run) in runs.into_iter().enumerate().filter(|(_, run)| !run.is_empty()) {
            let estimate = self.estimates[index];
            let placed = estimate.settle(self.sections(run), self.sizes, kept.as_ref().map(|kept| kept[index].len()));
            let overflow = placed.device_bytes().saturating_sub(placed.budget.bytes);
            for (shortfall, last) in attempt.shortfall.iter_mut().zip([Kind::Experts, Kind::Table]) {
                *shortfall = shortfall.saturating_add(overflow).saturating_add(estimate.spilled(&placed, last));
            }
            attempt.placements.push(placed);
        }
        attempt
    }
}
