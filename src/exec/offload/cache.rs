//! Which of one layer's experts should be in a device's memory.
//!
//! An expert's score counts its picks, older ones for less. That keeps what a text often needs through a token
//! that needs something else, which going by the last use alone does not.

/// What is left of a score after one more token.
const DECAY: f32 = 0.95;
/// A copy costs as much as a miss does, so an expert must beat the one that it replaces by this much.
const MARGIN: f32 = 0.5;
/// Until the scores have heard so many tokens, twice what they remember, their order changes with each.
const SETTLING_TOKENS: usize = 40;

pub(super) struct ExpertCache {
    slots: Vec<Slot>,
    /// By expert, counting from the first that the layer has here.
    scores: Vec<f32>,
    noted_tokens: usize,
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
        Self { slots: vec![Slot::Free; slots], scores: vec![0.0; experts], noted_tokens: 0 }
    }

    pub fn held(&self) -> impl Iterator<Item = ExpertSlot> {
        self.slots.iter().enumerate().filter_map(|(slot, &it)| match it {
            Slot::Holds(expert) => Some(ExpertSlot { expert, slot }),
            Slot::Free | Slot::Filling(_) => None,
        })
    }

    pub fn is_settled(&self) -> bool {
        self.noted_tokens >= SETTLING_TOKENS
    }

    /// Hears one token's picks.
    pub fn note(&mut self, picks: impl IntoIterator<Item = usize>) {
        // The floor keeps scores out of the slow subnormal numbers, and an expert that was seen above one that was not.
        self.scores.iter_mut().filter(|score| **score > 1e-6).for_each(|score| *score *= DECAY);
        picks.into_iter().for_each(|expert| self.scores[expert] += 1.0);
        self.noted_tokens = self.noted_tokens.saturating_add(1);
    }

    /// Gives the best experts that it lacks the slots that are free or were filled on the off chance, and at most
    /// `replacements` others. With `fills_up`, experts that were never picked take what then remains.
    pub fn admit(&mut self, mut replacements: usize, fills_up: bool) -> Vec<ExpertSlot> {
        let mut is_lacking = vec![true; self.scores.len()];
        for slot in &self.slots {
            if let Slot::Filling(expert) | Slot::Holds(expert) = *slot {
                is_lacking[expert] = false;
            }
        }
        let is_wanted = |&expert: &usize| is_lacking[expert] && (fills_up || self.scores[expert] > 0.0);
        let mut wanted = Vec::from_iter((0..self.scores.len()).filter(is_wanted));
        wanted.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        let mut arrivals = Vec::new();
        for expert in wanted {
            let free = self.slots.iter().position(|&slot| slot == Slot::Free);
            let Some(slot) = free.or_else(|| self.victim(self.scores[expert])) else { break };
            if matches!(self.slots[slot], Slot::Holds(old) if self.scores[old] > 0.0) {
                let Some(left) = replacements.checked_sub(1) else { break };
                replacements = left;
            }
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
        cache.admit(1, false);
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
        assert_eq!(cache.admit(1, false), [ExpertSlot { expert: 3, slot: 0 }]);
        assert_eq!((cache.held().count(), cache.admit(1, true)), (0, vec![]));
        cache.end_filling(false);
        assert_eq!((cache.held().count(), cache.admit(0, false).len()), (0, 1));
    }

    #[test]
    fn experts_that_only_fill_it_up_all_give_way_at_once() {
        let mut cache = ExpertCache::new(8, 3);
        cache.note([5]);
        assert_eq!(cache.admit(0, true).len(), 3);
        cache.end_filling(true);
        assert_eq!(step(&mut cache, &[5, 6, 7]), [5, 6, 7]);
    }
}
