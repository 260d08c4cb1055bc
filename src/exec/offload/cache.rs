//! Which of one layer's experts are in a device's memory.

use crate::backend::Buffer;

pub(super) struct ExpertCache {
    pub memory: Buffer,
    /// For each slot, its expert and when that was last wanted.
    slots: Vec<Option<(usize, u64)>>,
    now: u64,
}

/// An expert, and the slot that holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ExpertSlot {
    pub expert: usize,
    pub slot: usize,
}

impl ExpertCache {
    pub fn new(memory: Buffer, slots: usize) -> Self {
        Self { memory, slots: vec![None; slots], now: 0 }
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    pub fn is_full(&self) -> bool {
        self.slots.iter().all(Option::is_some)
    }

    pub fn clear(&mut self) {
        self.slots.fill(None);
    }

    /// Starts a step: returns the slots of those of `wanted` that are here, and leaves the others.
    pub fn take_hits(&mut self, wanted: &mut Vec<usize>) -> Vec<ExpertSlot> {
        self.now += 1;
        let mut hits = Vec::new();
        for (slot, (expert, used)) in self.slots.iter_mut().enumerate().filter_map(|(i, it)| Some((i, it.as_mut()?))) {
            if let Some(index) = wanted.iter().position(|it| it == expert) {
                *used = self.now;
                hits.push(ExpertSlot { expert: wanted.remove(index), slot });
            }
        }
        hits
    }

    /// Puts `expert` in place of the least recently used, unless this step uses every slot.
    pub fn admit(&mut self, expert: usize) -> Option<ExpertSlot> {
        let last_used = |slot: &usize| self.slots[*slot].map_or(0, |(_, used)| used);
        let slot = (0..self.slots.len()).min_by_key(last_used).filter(|slot| last_used(slot) < self.now)?;
        self.slots[slot] = Some((expert, self.now));
        Some(ExpertSlot { expert, slot })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_least_recently_used_goes_but_never_one_of_this_step() {
        let mut cache = ExpertCache::new(Buffer::on_device(Arc::new(()), 0), 2);
        let mut step = |mut wanted: Vec<usize>| {
            let pair = |it: ExpertSlot| (it.expert, it.slot);
            let hits = Vec::from_iter(cache.take_hits(&mut wanted).into_iter().map(pair));
            (hits, Vec::from_iter(wanted.into_iter().map(|expert| cache.admit(expert).map(pair))))
        };
        assert_eq!(step(vec![5, 6, 7]), (vec![], vec![Some((5, 0)), Some((6, 1)), None]));
        assert_eq!(step(vec![5]), (vec![(5, 0)], vec![]));
        assert_eq!(step(vec![7]), (vec![], vec![Some((7, 1))]));
        assert_eq!(step(vec![6, 7]), (vec![(7, 1)], vec![Some((6, 0))]));
    }
}
