//! The scheduler and the cache, against a pretended device whose pages and slots hold digests of prefixes.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fastrand::Rng;

use super::{Drafting, Entry, RequestId, Scheduled, Scheduler};
use crate::cache::{Capacity, Key, Move, Unit};

const PAGE: usize = 4;

fn digest(before: u64, token: u32) -> u64 {
    (before ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) + 1
}

struct Device {
    pages: Vec<[u64; PAGE]>,
    slots: Vec<u64>,
    checkpoints: Vec<u64>,
    host: HashMap<Key, [u64; PAGE]>,
    has_state: bool,
    computed: usize,
}

impl Device {
    fn new(capacity: Capacity) -> Self {
        let (pages, slots) = (vec![[0; PAGE]; capacity.pages], vec![0; capacity.slots]);
        Self {
            pages,
            checkpoints: slots.clone(),
            slots,
            host: HashMap::new(),
            has_state: capacity.slot_bytes > 0,
            computed: 0,
        }
    }

    /// Fails unless every span finds the history of its own sequence.
    fn run(&mut self, pass: &Scheduled, scheduler: &Scheduler) {
        for &change in &pass.moves {
            match change {
                Move::Save { from: Unit::Page(page), key } => drop(self.host.insert(key, self.pages[page as usize])),
                Move::Save { from: Unit::Slot(slot), key } => drop(self.host.insert(key, [self.slots[slot]; PAGE])),
                Move::Restore { key, to: Unit::Page(page) } => self.pages[page as usize] = self.host[&key],
                Move::Restore { key, to: Unit::Slot(slot) } => self.slots[slot] = self.host[&key][0],
                Move::Forget(key) => assert!(self.host.remove(&key).is_some()),
                Move::ForgetAll => self.host.clear(),
                Move::Checkpoint(slot) => self.checkpoints[slot] = self.slots[slot],
                Move::Rollback(slot) => self.slots[slot] = self.checkpoints[slot],
            }
        }
        let mut fed = pass.batch.tokens.iter();
        for (span, entry) in pass.batch.spans.iter().zip(&pass.entries) {
            let (tokens, _) = scheduler.sequence(entry.request);
            let mut prefix = 0;
            for (position, &token) in tokens[..entry.positions.end].iter().chain(&entry.draft).enumerate() {
                if self.has_state && position == span.position && position > 0 {
                    assert_eq!(self.slots[span.slot], prefix, "the slot is of another prefix");
                }
                prefix = digest(prefix, token);
                let cached = &mut self.pages[span.pages[position / PAGE] as usize][position % PAGE];
                if position >= span.position {
                    assert_eq!(fed.next(), Some(&token));
                    *cached = prefix;
                }
                assert_eq!(*cached, prefix, "position {position} is of another prefix");
            }
            self.slots[span.slot] = prefix;
        }
        self.computed += pass.batch.tokens.len();
    }
}

struct Trial {
    scheduler: Scheduler,
    device: Device,
    depth: usize,
    batch: usize,
    random: Rng,
    accepted: usize,
    in_flight: VecDeque<Vec<Entry>>,
    /// The length at which each request ends.
    goals: BTreeMap<RequestId, usize>,
    history: Vec<Vec<u32>>,
    next_id: u64,
}

impl Trial {
    fn new(capacity: Capacity, batch: usize, stages: usize) -> Self {
        Self::drafting(capacity, batch, stages, 0)
    }

    fn drafting(capacity: Capacity, batch: usize, stages: usize, longest: usize) -> Self {
        Self {
            scheduler: Scheduler::new(
                capacity,
                batch,
                stages,
                Drafting { longest, is_recurrent: capacity.slot_bytes > 0 },
            ),
            batch,
            random: Rng::with_seed(1),
            accepted: 0,
            device: Device::new(capacity),
            depth: stages,
            in_flight: VecDeque::new(),
            goals: BTreeMap::new(),
            history: vec![Vec::new()],
            next_id: 0,
        }
    }

    fn add(&mut self, prompt: Vec<u32>, snapshots: &[usize], goal: usize) -> RequestId {
        let id = RequestId(self.next_id);
        self.next_id += 1;
        self.goals.insert(id, goal);
        self.scheduler.add(id, prompt, snapshots, usize::MAX);
        id
    }

    fn end(&mut self, id: RequestId) {
        self.history.push(self.scheduler.sequence(id).0.to_vec());
        self.goals.remove(&id);
        self.scheduler.remove(id);
    }

    /// Three of four drafted tokens are right.
    fn schedule(&mut self) -> Option<Scheduled> {
        let scheduled = self.scheduler.schedule(|openings, mut rows| {
            let drafts = openings.iter().map(|opening| {
                let count = self.random.usize(..=opening.room.min(self.batch - rows));
                rows += count;
                let guess = |len: usize| if self.random.u32(..4) == 0 { 7 } else { len as u32 % 3 };
                (opening.tokens.len()..).take(count).map(guess).collect()
            });
            Ok(drafts.collect())
        });
        scheduled.unwrap()
    }

    /// Returns those that got a token.
    fn step(&mut self) -> Vec<RequestId> {
        while self.in_flight.len() < self.depth
            && let Some(pass) = self.schedule()
        {
            assert!(pass.batch.tokens.len() <= self.batch);
            self.device.run(&pass, &self.scheduler);
            self.in_flight.push_back(pass.entries);
        }
        let entries = self.in_flight.pop_front().unwrap_or_default().into_iter();
        let drawn = Vec::from_iter(entries.filter(|it| it.draws && self.goals.contains_key(&it.request)));
        drawn.iter().for_each(|entry| self.draw(entry));
        drawn.iter().map(|entry| entry.request).collect()
    }

    fn draw(&mut self, entry: &Entry) {
        let (id, mut accepted) = (entry.request, 0);
        let push = |scheduler: &mut Scheduler| {
            let len = scheduler.sequence(id).0.len();
            (len < self.goals[&id]).then_some(len as u32 % 3).inspect(|&token| scheduler.push_token(id, token))
        };
        let mut token = push(&mut self.scheduler);
        while token.is_some() && token.as_ref() == entry.draft.get(accepted) {
            accepted += 1;
            token = push(&mut self.scheduler);
        }
        self.scheduler.settle(entry, accepted);
        self.accepted += accepted;
        // As a grammar forces some.
        if !entry.draft.is_empty() && self.random.u32(..8) == 0 {
            (0..6).for_each(|_| _ = push(&mut self.scheduler));
        }
        if token.is_none() {
            self.end(id);
        }
    }

    /// Returns how many tokens that took.
    fn finish(&mut self) -> usize {
        let before = self.device.computed;
        for _ in 0..100_000 {
            if self.goals.is_empty() {
                return self.device.computed - before;
            }
            self.step();
        }
        panic!("{:?} never end", self.goals);
    }
}

fn capacity(pages: usize, slots: usize, slot_bytes: usize, host_bytes: usize) -> Capacity {
    Capacity { page_rows: PAGE, pages, slots, page_bytes: 744, slot_bytes, host_bytes }
}

#[test]
fn every_span_finds_its_own_history_and_nothing_leaks() {
    let mut accepted = 0;
    for seed in 0..800 {
        let mut random = Rng::with_seed(seed);
        let slot_bytes = [0, 1744][random.usize(..2)];
        let capacity =
            capacity(random.usize(2..14), random.usize(1..6), slot_bytes, [0, 3000, 9000, 90_000][random.usize(..4)]);
        let context = capacity.pages * PAGE;
        let mut trial =
            Trial::drafting(capacity, random.usize(1..20), random.usize(1..4), [0, 2, 7][random.usize(..3)]);
        for _ in 0..300 {
            match random.u32(..100) {
                0..12 => {
                    let mut prompt = trial.history[random.usize(..trial.history.len())].clone();
                    prompt.truncate(random.usize(..=2 * prompt.len()));
                    prompt.extend((0..random.usize(1..9)).map(|_| random.u32(..2)));
                    prompt.truncate(context);
                    trial.history.push(prompt.clone());
                    let goal = random.usize(prompt.len()..=context);
                    trial.add(prompt, &[random.usize(..context)], goal);
                }
                12..16 if !trial.goals.is_empty() => trial.end(*random.choice(trial.goals.keys()).unwrap()),
                16 => {
                    trial.in_flight.clear();
                    trial.scheduler.restart();
                }
                _ => drop(trial.step()),
            }
            assert!(trial.scheduler.stats().host_cache_bytes <= capacity.host_bytes);
        }
        trial.finish();
        let stats = trial.scheduler.stats();
        assert_eq!((stats.running, stats.waiting, stats.used_tokens), (0, 0, 0), "seed {seed}");
        assert!(trial.device.host.len() * 1000 <= capacity.host_bytes, "seed {seed}: the host keeps too much");
        accepted += trial.accepted;
    }
    assert!(accepted > 10_000, "{accepted}");
}

#[test]
fn a_long_prompt_does_not_hold_up_those_that_are_decoding() {
    let mut trial = Trial::new(capacity(100, 3, 0, 0), 16, 1);
    let decoding = [trial.add(vec![0], &[], 60), trial.add(vec![1], &[], 60)];
    trial.step();
    let long = trial.add(vec![2; 140], &[], 140);
    (0..9).for_each(|_| assert_eq!(trial.step(), decoding));
    assert_eq!(trial.step(), [decoding[0], decoding[1], long]);
}

#[test]
fn decoding_sequences_are_shared_among_the_stages() {
    let mut trial = Trial::new(capacity(100, 8, 0, 0), 64, 2);
    (0..8).for_each(|token| _ = trial.add(vec![token; 3], &[], 40));
    trial.step();
    for _ in 0..10 {
        assert_eq!(trial.step().len(), 4);
        assert_eq!(trial.in_flight.len(), 1, "the first device has the next pass meanwhile");
    }
}

#[test]
fn an_evicted_prefix_comes_back_from_the_host_store() {
    for (host_bytes, computed) in [(0, 21), (20_000, 1)] {
        let mut trial = Trial::new(capacity(6, 1, 0, host_bytes), 64, 1);
        for (token, expected) in [(0, 21), (1, 21), (0, computed)] {
            trial.add(vec![token; 21], &[], 21);
            assert_eq!(trial.finish(), expected);
        }
    }
}

#[test]
fn an_edited_conversation_goes_on_from_the_last_snapshot_before_the_edit() {
    let mut trial = Trial::new(capacity(100, 1, 1744, 90_000), 64, 1);
    trial.add(vec![0; 50], &[9, 22, 41], 50);
    trial.finish();
    // The snapshot for position 22 was taken at 20.
    trial.add([vec![0; 30], vec![1; 5]].concat(), &[], 35);
    assert_eq!(trial.finish(), 35 - 20);
    // That one has left a snapshot where it parted from the first.
    trial.add([vec![0; 30], vec![2; 5]].concat(), &[], 35);
    assert_eq!(trial.finish(), 35 - 28);
}

#[test]
fn a_turn_that_keeps_the_reply_goes_on_from_near_its_end() {
    let mut trial = Trial::new(capacity(100, 1, 1744, 90_000), 64, 1);
    trial.add(vec![0; 10], &[], 110);
    trial.finish();
    // One snapshot is of the prompt, and one of position 96.
    assert_eq!(trial.scheduler.stats().host_cache_bytes, 2 * 2000);
    trial.add([trial.history[1].clone(), vec![1; 5]].concat(), &[], 115);
    assert_eq!(trial.finish(), 115 - 96);
}
