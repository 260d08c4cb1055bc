//! Continuous batching: every pass takes the sequences that are decoding, and chunks of waiting prompts.
//!
//! The cache is updated as a pass is scheduled, and not when it ends. Devices take passes in order, so a later
//! one finds whatever an earlier one is to write.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{EngineStats, RequestId};
use crate::{
    backend::{Batch, Span},
    cache::{Capacity, Lease, Move, PrefixCache},
};

/// When a prompt starts, so many waiting ones are searched for a prefix in common with it.
const LOOKAHEAD: usize = 64;
/// A reply's slot is saved after so many pages, so that a turn which keeps the reply need not compute it again.
const PAGES_BETWEEN_SNAPSHOTS: usize = 8;

pub(crate) struct Scheduler {
    cache: PrefixCache,
    /// The oldest first.
    waiting: BTreeMap<RequestId, Sequence>,
    running: BTreeMap<RequestId, (Sequence, Lease)>,
    /// The most rows in a pass.
    batch: usize,
    /// The decoding sequences are shared among so many passes, which different devices then work on at once.
    stages: usize,
    passes: u64,
}

struct Sequence {
    /// The prompt, and the reply so far.
    tokens: Vec<u32>,
    /// How many of them have been scheduled.
    computed: usize,
    /// The most of them in one pass.
    chunk: usize,
    /// Positions at which its slot is to be saved.
    snapshots: BTreeSet<usize>,
    /// Whether it may go on from a cached prefix.
    reuses: bool,
    /// Whether a pass in flight will give its next token.
    awaits_token: bool,
    /// As of when it first ran.
    reused: Option<usize>,
    last_pass: u64,
}

impl Sequence {
    fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }
}

/// One pass.
pub(crate) struct Scheduled {
    pub moves: Vec<Move>,
    pub batch: Batch,
    /// For each span.
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub request: RequestId,
    pub positions: Range<usize>,
    /// Whether it reaches the end of its sequence, so that the next token is drawn from its last row.
    pub draws: bool,
}

impl Scheduler {
    pub fn new(capacity: Capacity, batch: usize, stages: usize) -> Self {
        let cache = PrefixCache::new(capacity);
        Self { cache, waiting: BTreeMap::new(), running: BTreeMap::new(), batch, stages, passes: 0 }
    }

    /// `tokens` are at least one, and no more than the pool holds.
    pub fn add(&mut self, id: RequestId, tokens: Vec<u32>, snapshots: &[usize], chunk: usize) {
        // The same prompt again, or one that extends it, goes on from its last whole page.
        let last = tokens.len() - 1;
        let snapshots = snapshots.iter().chain([&last]).map(|&position| self.page_start(position.min(last))).collect();
        let sequence = Sequence {
            tokens,
            computed: 0,
            chunk,
            snapshots,
            reuses: true,
            awaits_token: false,
            reused: None,
            last_pass: 0,
        };
        self.waiting.insert(id, sequence);
    }

    /// Makes a waiting sequence compute every position, whatever is cached.
    pub fn forbid_reuse(&mut self, id: RequestId) {
        self.waiting.entry(id).and_modify(|sequence| sequence.reuses = false);
    }

    /// Returns how many of its tokens were reused.
    pub fn remove(&mut self, id: RequestId) -> usize {
        self.set_back(id);
        self.waiting.remove(&id).and_then(|sequence| sequence.reused).unwrap_or(0)
    }

    /// The tokens of a sequence that it has, and how many of them were reused.
    pub fn sequence(&self, id: RequestId) -> (&[u32], usize) {
        let sequence = self.running.get(&id).map_or_else(|| &self.waiting[&id], |(sequence, _)| sequence);
        (&sequence.tokens, sequence.reused.unwrap_or(0))
    }

    /// Appends the token that a sequence awaited. It must still fit the pool.
    pub fn push_token(&mut self, id: RequestId, token: u32) {
        let running = self.running.get_mut(&id).map(|(sequence, _)| sequence);
        if let Some(sequence) = running.or(self.waiting.get_mut(&id)) {
            sequence.tokens.push(token);
            sequence.awaits_token = false;
        }
    }

    /// After a failed pass nothing is known of any page, so every sequence starts again.
    pub fn restart(&mut self) {
        let running = std::mem::take(&mut self.running);
        self.waiting.extend(running.into_iter().map(|(id, (sequence, _))| (id, sequence)));
        self.waiting.values_mut().for_each(|sequence| sequence.awaits_token = false);
        self.cache.clear();
    }

    pub fn stats(&self) -> EngineStats {
        let Capacity { page_rows, pages, slots, .. } = self.cache.capacity;
        EngineStats {
            running: slots - self.cache.free_slots(),
            waiting: self.waiting.len(),
            pool_tokens: pages * page_rows,
            used_tokens: (pages - self.cache.free_pages() - self.cache.idle_pages()) * page_rows,
            cached_tokens: self.cache.idle_pages() * page_rows,
            host_cache_bytes: self.cache.stored_bytes(),
        }
    }

    /// The next pass, which must be submitted. `None` if every sequence waits for a token or for room.
    pub fn schedule(&mut self) -> Option<Scheduled> {
        self.admit();
        let mut chosen = Vec::from_iter(self.choose_decoding().into_iter().map(|id| (id, 1)));
        let mut room = self.batch - chosen.len();
        for (&id, (sequence, _)) in self.running.iter().filter(|(_, (sequence, _))| sequence.uncomputed() > 1) {
            let next_snapshot =
                sequence.snapshots.range(sequence.computed + 1..).next().filter(|_| self.cache.takes_snapshots());
            let end = next_snapshot.copied().unwrap_or(sequence.tokens.len());
            let rows = (end - sequence.computed).min(sequence.chunk).min(room);
            chosen.extend((rows > 0).then_some((id, rows)));
            room -= rows;
        }
        if chosen.is_empty() {
            return None;
        }
        // These come before the pass. Those of its own snapshots come before the next.
        let mut pass = Scheduled { moves: self.cache.take_moves(), batch: Batch::default(), entries: Vec::new() };
        self.passes += 1;
        for (request, rows) in chosen {
            let (sequence, lease) = self.running.get_mut(&request)?;
            let positions = sequence.computed..sequence.computed + rows;
            pass.batch.tokens.extend(&sequence.tokens[positions.clone()]);
            pass.batch.spans.push(Span {
                position: positions.start,
                rows,
                pages: lease.pages.clone(),
                slot: lease.slot,
            });
            sequence.computed = positions.end;
            sequence.awaits_token = sequence.uncomputed() == 0;
            sequence.last_pass = self.passes;
            self.cache.publish(lease, &sequence.tokens[..positions.end]);
            if self.cache.takes_snapshots() {
                let interval = PAGES_BETWEEN_SNAPSHOTS * self.cache.capacity.page_rows;
                if sequence.snapshots.contains(&positions.end) {
                    self.cache.snapshot(lease);
                } else if rows == 1 && positions.end % interval == 0 {
                    self.cache.move_reply_snapshot(lease);
                }
            }
            pass.entries.push(Entry { request, positions, draws: sequence.awaits_token });
        }
        Some(pass)
    }

    /// Starts waiting sequences, the oldest first, as far as slots and pages go.
    fn admit(&mut self) {
        let candidates = self.waiting.iter().filter(|(_, sequence)| !sequence.awaits_token).map(|(&id, _)| id);
        for id in Vec::from_iter(candidates.take(self.cache.capacity.slots + LOOKAHEAD)) {
            if self.cache.free_slots() == 0 {
                return;
            }
            let reuses = self.waiting[&id].reuses;
            if reuses && self.waits_for_prefix(id) {
                continue;
            }
            // A page is left for each running sequence, or the new one would be set back at once. None may
            // overtake this one, which would starve a long prompt.
            let Some(lease) = self.cache.acquire(&self.waiting[&id].tokens, self.running.len(), reuses) else { return };
            let Some(mut sequence) = self.waiting.remove(&id) else { return };
            sequence.computed = lease.reused;
            sequence.reused.get_or_insert(lease.reused);
            if self.cache.takes_snapshots() {
                let others = self.waiting.values().take(LOOKAHEAD);
                let partings = Vec::from_iter(others.map(|other| self.common_prefix(other, &sequence)));
                sequence.snapshots.extend(partings.into_iter().chain([lease.matched]));
            }
            self.running.insert(id, (sequence, lease));
        }
    }

    /// Whether a running sequence is about to compute a prefix of this one, which it should then share.
    fn waits_for_prefix(&mut self, id: RequestId) -> bool {
        let sequence = &self.waiting[&id];
        let in_prompts = self.running.iter().filter(|(_, (other, _))| other.uncomputed() > 1);
        let coming =
            in_prompts.map(|(&other_id, (other, _))| (self.common_prefix(sequence, other), other.computed, other_id));
        let Some((shared, _, other_id)) = coming.filter(|(shared, computed, _)| shared > computed).max() else {
            return false;
        };
        if !self.cache.can_share() || shared <= self.cache.reusable(&sequence.tokens) {
            return false;
        }
        if let Some((other, _)) = self.running.get_mut(&other_id) {
            other.snapshots.insert(shared);
        }
        true
    }

    /// This pass's share of the sequences that have one token to compute, each with a page for it.
    fn choose_decoding(&mut self) -> Vec<RequestId> {
        let decoding = self.running.values().filter(|(sequence, _)| sequence.uncomputed() <= 1).count();
        let has_prompts = decoding < self.running.len();
        // However many are decoding, prompts get half of the rows.
        let rows = if has_prompts { self.batch.div_ceil(2) } else { self.batch };
        let ready = self.running.iter().filter(|(_, (sequence, _))| sequence.uncomputed() == 1);
        let mut ready = Vec::from_iter(ready.map(|(&id, (sequence, _))| (sequence.last_pass, id)));
        ready.sort();
        ready.truncate(decoding.div_ceil(self.stages).min(rows));

        let mut chosen = Vec::from_iter(ready.into_iter().map(|(_, id)| id));
        chosen.sort();
        // The youngest gives way, so the oldest always goes on. None that has got its page is younger than the next.
        chosen.retain(|id| {
            while let Some((sequence, lease)) = self.running.get_mut(id) {
                if self.cache.grow(lease, sequence.tokens.len()) {
                    return true;
                }
                let youngest = self.running.last_key_value().map_or(*id, |(&youngest, _)| youngest);
                self.set_back(youngest);
            }
            false
        });
        chosen
    }

    /// Makes a running sequence wait again. Its full pages stay in the cache for as long as they can.
    fn set_back(&mut self, id: RequestId) {
        if let Some((sequence, lease)) = self.running.remove(&id) {
            self.cache.release(lease);
            self.waiting.insert(id, sequence);
        }
    }

    /// How much of `source` that `sequence` could go on from.
    fn common_prefix(&self, sequence: &Sequence, source: &Sequence) -> usize {
        let before_last = &sequence.tokens[..sequence.tokens.len() - 1];
        self.page_start(before_last.iter().zip(&source.tokens).take_while(|(a, b)| a == b).count())
    }

    fn page_start(&self, position: usize) -> usize {
        position - position % self.cache.capacity.page_rows
    }
}
