//! Continuous batching: every pass takes the sequences that are decoding, and chunks of waiting prompts.
//!
//! The cache is updated as a pass is scheduled, and not when it ends. Devices take passes in order, so a later
//! one finds whatever an earlier one is to write.

use std::collections::{BTreeMap, BTreeSet};

use super::{EngineStats, Entry, Opening, RequestId, Scheduled};
use crate::{
    Result,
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
    drafting: Drafting,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Drafting {
    /// The most tokens in a draft. Sequences get their pages so far ahead.
    pub longest: usize,
    /// Whether a rejected draft spoils a slot. That is then rolled back, and the pass's right tokens are computed
    /// again at the start of the sequence's next span.
    pub is_recurrent: bool,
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
    /// These three hold for as long as it keeps its slot.
    has_started: bool,
    has_drawn: bool,
    needs_rollback: bool,
}

impl Sequence {
    fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether it is past its prompt. It may still have several tokens to compute: forced ones, or a rolled back span.
    fn is_decoding(&self) -> bool {
        self.has_drawn || self.uncomputed() <= 1
    }
}

impl Scheduler {
    pub fn new(capacity: Capacity, batch: usize, stages: usize, drafting: Drafting) -> Self {
        let cache = PrefixCache::new(capacity);
        Self { cache, waiting: BTreeMap::new(), running: BTreeMap::new(), batch, stages, passes: 0, drafting }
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
            has_started: false,
            has_drawn: false,
            needs_rollback: false,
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
            sequence.has_drawn = true;
        }
    }

    /// Keeps the rows of the first `accepted` tokens of an entry's draft, which have been pushed, and no others.
    pub fn settle(&mut self, entry: &Entry, accepted: usize) {
        let Some((sequence, lease)) = self.running.get_mut(&entry.request).filter(|_| !entry.draft.is_empty()) else {
            return;
        };
        // Pages and rings need nothing: what lies beyond a sequence's end is overwritten before it is read.
        let end = entry.positions.end + accepted;
        sequence.needs_rollback = self.drafting.is_recurrent && accepted < entry.draft.len();
        sequence.computed = if sequence.needs_rollback { entry.positions.start } else { end };
        self.cache.publish(lease, &sequence.tokens[..end]);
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
    ///
    /// Unless the pass has a prompt, `draft` is asked for a draft for each opening, and told the rows of the pass.
    pub fn schedule(
        &mut self,
        draft: impl FnOnce(&[Opening<'_>], usize) -> Result<Vec<Vec<u32>>>,
    ) -> Result<Option<Scheduled>> {
        self.admit();
        // A model that drafts hears of a pass's moves only after it, and so may use only pages from earlier passes.
        let leased = BTreeMap::from_iter(self.running.iter().map(|(&id, (_, lease))| (id, lease.pages.len())));
        let mut chosen = self.choose_decoding();
        let decoding = chosen.len();
        let mut room = self.batch - chosen.iter().map(|(_, rows)| rows).sum::<usize>();
        for (&id, (sequence, _)) in self.running.iter().filter(|(_, (sequence, _))| !sequence.is_decoding()) {
            let next_snapshot =
                sequence.snapshots.range(sequence.computed + 1..).next().filter(|_| self.cache.takes_snapshots());
            let end = next_snapshot.copied().unwrap_or(sequence.tokens.len());
            let rows = (end - sequence.computed).min(sequence.chunk).min(room);
            chosen.extend((rows > 0).then_some((id, rows)));
            room -= rows;
        }
        if chosen.is_empty() {
            return Ok(None);
        }

        let may_draft = chosen.len() == decoding && self.drafting.longest > 0;
        let openings =
            chosen.iter().filter(|_| may_draft).filter_map(|&(id, rows)| self.opening(id, rows, leased[&id]));
        let openings = Vec::from_iter(openings);
        let drafts = if openings.is_empty() { Vec::new() } else { draft(&openings, self.batch - room)? };
        let mut drafts = BTreeMap::from_iter(openings.iter().map(|opening| opening.request).zip(drafts));
        let mut spans =
            Vec::from_iter(chosen.into_iter().map(|(id, rows)| (id, rows, drafts.remove(&id).unwrap_or_default())));
        // Each order of lengths is another program.
        spans[..decoding].sort_by_key(|(_, rows, draft)| rows + draft.len());
        for (id, _, draft) in &spans {
            self.grow_ahead(*id, draft.len());
        }

        // These come before the pass. Those of its own snapshots come before the next.
        let mut pass = Scheduled { moves: self.cache.take_moves(), batch: Batch::default(), entries: Vec::new() };
        self.passes += 1;
        spans.into_iter().for_each(|(id, rows, draft)| self.add_span(&mut pass, id, rows, draft));
        Ok(Some(pass))
    }

    fn opening(&self, request: RequestId, known_rows: usize, pages: usize) -> Option<Opening<'_>> {
        let (sequence, lease) = &self.running[&request];
        let mut end = pages * self.cache.capacity.page_rows;
        if let Some(interval) = self.reply_snapshot_interval() {
            // A snapshot is of tokens that are certain, and is not saved before the next pass.
            let is_being_saved = sequence.computed % interval == 0;
            end = if is_being_saved { 0 } else { end.min((sequence.computed + 1).next_multiple_of(interval) - 1) };
        }
        let room = end.saturating_sub(sequence.tokens.len()).min(self.drafting.longest);
        let is_open = sequence.has_drawn && known_rows == sequence.uncomputed() && room > 0;
        is_open.then(|| Opening {
            request,
            tokens: &sequence.tokens,
            known_rows,
            room,
            slot: lease.slot,
            pages: &lease.pages,
        })
    }

    /// Gets the pages for a draft in the pass after this one, if every other sequence can still have one.
    fn grow_ahead(&mut self, id: RequestId, drafted: usize) {
        let spare = self.running.len() - 1;
        if let Some((sequence, lease)) = self.running.get_mut(&id).filter(|_| self.drafting.longest > 0) {
            self.cache.grow(lease, sequence.tokens.len() + drafted + 1 + self.drafting.longest, spare);
        }
    }

    fn add_span(&mut self, pass: &mut Scheduled, request: RequestId, rows: usize, draft: Vec<u32>) {
        let interval = self.reply_snapshot_interval();
        let Some((sequence, lease)) = self.running.get_mut(&request) else { return };
        let is_decoding = sequence.is_decoding();
        let positions = sequence.computed..sequence.computed + rows;
        // After a rollback the checkpoint is still that of the slot.
        if std::mem::take(&mut sequence.needs_rollback) {
            pass.moves.push(Move::Rollback(lease.slot));
        } else if self.drafting.is_recurrent && !draft.is_empty() {
            pass.moves.push(Move::Checkpoint(lease.slot));
        }
        pass.batch.tokens.extend(sequence.tokens[positions.clone()].iter().chain(&draft));
        let pages = lease.pages.clone();
        pass.batch.spans.push(Span { position: positions.start, rows: rows + draft.len(), pages, slot: lease.slot });
        sequence.computed = positions.end;
        sequence.awaits_token = sequence.uncomputed() == 0;
        sequence.last_pass = self.passes;
        self.cache.publish(lease, &sequence.tokens[..positions.end]);
        if let Some(interval) = interval.filter(|_| draft.is_empty()) {
            if sequence.snapshots.contains(&positions.end) {
                self.cache.snapshot(lease);
            } else if is_decoding && positions.end % interval == 0 {
                self.cache.move_reply_snapshot(lease);
            }
        }
        let starts = !std::mem::replace(&mut sequence.has_started, true);
        pass.entries.push(Entry { request, positions, draft, draws: sequence.awaits_token, starts, is_decoding });
    }

    fn reply_snapshot_interval(&self) -> Option<usize> {
        self.cache.takes_snapshots().then_some(PAGES_BETWEEN_SNAPSHOTS * self.cache.capacity.page_rows)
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
            sequence.has_started = false;
            sequence.has_drawn = false;
            sequence.needs_rollback = false;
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
        let in_prompts = self.running.iter().filter(|(_, (other, _))| !other.is_decoding());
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

    /// This pass's share of the sequences that are decoding, each with its rows, and with pages for them.
    fn choose_decoding(&mut self) -> Vec<(RequestId, usize)> {
        let decoding = || self.running.iter().filter(|(_, (sequence, _))| sequence.is_decoding());
        let count = decoding().count();
        // However many are decoding, prompts get half of the rows.
        let most_rows = if count < self.running.len() { self.batch.div_ceil(2) } else { self.batch };
        let ready = decoding().filter(|(_, (sequence, _))| sequence.uncomputed() > 0);
        let mut ready = Vec::from_iter(ready.map(|(&id, (sequence, _))| (sequence.last_pass, id)));
        ready.sort();
        ready.truncate(count.div_ceil(self.stages).min(most_rows));

        let mut spare_rows = most_rows - ready.len();
        let mut chosen = Vec::from_iter(ready.into_iter().map(|(_, id)| {
            let (sequence, _) = &self.running[&id];
            let to_snapshot = self.reply_snapshot_interval().map_or(usize::MAX, |it| it - sequence.computed % it);
            let rows = sequence.uncomputed().min(to_snapshot).min(1 + spare_rows);
            spare_rows -= rows - 1;
            (id, rows)
        }));
        chosen.sort();
        // The youngest gives way, so the oldest always goes on. None that has got its page is younger than the next.
        chosen.retain(|(id, _)| {
            while let Some((sequence, lease)) = self.running.get_mut(id) {
                if self.cache.grow(lease, sequence.tokens.len(), 0) {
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
