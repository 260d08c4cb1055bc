//! Which of one layer's experts should be in a device's memory.
//!
//! An expert's score counts its picks, older ones for less. That keeps what a text often needs through a token
//! that needs something else, which going by the last use alone does not.

/// What is left of a score after one more token.
const DECAY: f32 = 0.95;
/// A copy costs as much as a miss does, so an expert must beat the one that it replaces by this much.
const MARGIN: f32 = 0.5;

pub(super) struct ExpertCache {
    slots: Vec<Slot>,
    /// By expert, counting from the first that the layer has here.
    scores: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Free,
    /// Its copy may still be under way.
    Filling(usize),
    Holds(usize),
}

/// An expert, and the slot that holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ExpertSlot {
    pub expert: usize,
    pub slot: usize,
}

impl ExpertCache {
    pub fn new(experts: usize, slots: usize) -> Self {
        Self { slots: vec![Slot::Free; slots], scores: vec![0.0; experts] }
    }

    pub fn held(&self) -> impl Iterator<Item = ExpertSlot> {
        self.slots.iter().enumerate().filter_map(|(slot, &it)| match it {
            Slot::Holds(expert) => Some(ExpertSlot { expert, slot }),
            Slot::Free | Slot::Filling(_) => None,
        })
    }

    pub fn has_room(&self) -> bool {
        self.slots.contains(&Slot::Free)
    }

    /// Hears one token's picks.
    pub fn note(&mut self, picks: impl IntoIterator<Item = usize>) {
        // The floor keeps scores out of the slow subnormal numbers, and an expert that was seen above one that was not.
        self.scores.iter_mut().filter(|score| **score > 1e-6).for_each(|score| *score *= DECAY);
        picks.into_iter().for_each(|expert| self.scores[expert] += 1.0);
    }

    /// Gives the best experts that it lacks the free slots, and at most `replacements` others.
    pub fn admit(&mut self, mut replacements: usize) -> Vec<ExpertSlot> {
        let mut lacking = self.scores.clone();
        for slot in &self.slots {
            if let Slot::Filling(expert) | Slot::Holds(expert) = *slot {
                lacking[expert] = 0.0;
            }
        }
        let mut arrivals = Vec::new();
        while let Some(expert) = (0..lacking.len()).max_by(|&a, &b| lacking[a].total_cmp(&lacking[b])) {
            let score = std::mem::take(&mut lacking[expert]);
            let free = self.slots.iter().position(|&slot| slot == Slot::Free).filter(|_| score > 0.0);
            let Some(slot) = free.or_else(|| self.victim(score).filter(|_| replacements > 0)) else { break };
            replacements -= usize::from(free.is_none());
            self.slots[slot] = Slot::Filling(expert);
            arrivals.push(ExpertSlot { expert, slot });
        }
        arrivals
    }

    /// The slot of the worst expert, if one with this score should have it.
    fn victim(&self, score: f32) -> Option<usize> {
        let worst = self.held().min_by(|a, b| self.scores[a.expert].total_cmp(&self.scores[b.expert]))?;
        (score > self.scores[worst.expert] + MARGIN).then_some(worst.slot)
    }

    /// All copies have ended, and either `arrived` or failed.
    pub fn end_filling(&mut self, arrived: bool) {
        for slot in &mut self.slots {
            if let Slot::Filling(expert) = *slot {
                *slot = if arrived { Slot::Holds(expert) } else { Slot::Free };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(cache: &mut ExpertCache, picks: &[usize]) -> Vec<usize> {
        cache.note(picks.iter().copied());
        cache.admit(1);
        cache.end_filling(true);
        let mut held = Vec::from_iter(cache.held().map(|it| it.expert));
        held.sort_unstable();
        held
    }

    #[test]
    fn favourites_outlast_a_stray_pick_but_not_a_change_of_subject() {
        let mut cache = ExpertCache::new(8, 2);
        assert_eq!(step(&mut cache, &[5]), [5]);
        for _ in 0..10 {
            assert_eq!(step(&mut cache, &[5, 6]), [5, 6]);
        }
        assert_eq!(step(&mut cache, &[1, 2]), [5, 6]);
        assert_eq!((0..12).map(|_| step(&mut cache, &[1, 2])).last().unwrap(), [1, 2]);
    }

    #[test]
    fn a_slot_is_unused_while_it_fills_and_free_if_that_fails() {
        let mut cache = ExpertCache::new(8, 1);
        cache.note([3]);
        assert_eq!(cache.admit(1), [ExpertSlot { expert: 3, slot: 0 }]);
        assert_eq!((cache.held().count(), cache.has_room()), (0, false));
        cache.end_filling(false);
        assert_eq!((cache.held().count(), cache.has_room()), (0, true));
    }
}
