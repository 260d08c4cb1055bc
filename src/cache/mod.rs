//! Which page and slot holds what. It is bookkeeping only: what must be copied comes out as [`Move`]s.
//!
//! Full pages are nodes of a tree of prefixes, which sequences share. A node that nobody uses keeps its page until
//! that is needed, and then moves to the host store, until that room is needed too. Rings and recurrent states have
//! no past, so a model with those can go on only from a node that has a snapshot of its slot.

mod tree;

use std::collections::BTreeMap;

use self::tree::{NodeId, Place, Stored, Tree};

/// What an entry of the host store is taken to cost beside its bytes, which may be none.
const ENTRY_BYTES: usize = 256;

/// Names something in the host store.
pub(crate) type Key = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unit {
    Page(u32),
    Slot(usize),
}

/// To be carried out in order, before the next pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Move {
    Save {
        from: Unit,
        key: Key,
    },
    Restore {
        key: Key,
        to: Unit,
    },
    Forget(Key),
    ForgetAll,
    /// Keeps a copy of this slot's recurrent states on their devices, and puts that back.
    Checkpoint(usize),
    Rollback(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub page_rows: usize,
    pub pages: usize,
    pub slots: usize,
    pub page_bytes: usize,
    /// Zero if the model has no ring and no recurrent state.
    pub slot_bytes: usize,
    pub host_bytes: usize,
}

/// What one running sequence holds.
#[derive(Debug)]
pub(crate) struct Lease {
    pub slot: usize,
    pub pages: Vec<u32>,
    /// The nodes of its first pages. The others are its own.
    path: Vec<NodeId>,
    /// The positions that it did not have to compute.
    pub reused: usize,
    /// Where it parts from the prefixes that were cached.
    pub matched: usize,
    /// The node of the one snapshot that follows its reply.
    reply_snapshot: Option<NodeId>,
}

#[derive(Clone, Copy)]
enum Entry {
    Page(NodeId),
    Snapshot(NodeId),
}

pub(crate) struct PrefixCache {
    pub capacity: Capacity,
    tree: Tree,
    free_pages: Vec<u32>,
    free_slots: Vec<usize>,
    /// Nodes with a page and no user, by when they were last used. A node is always later than its children.
    idle: BTreeMap<u64, NodeId>,
    /// The host store, by when each entry was last used.
    stored: BTreeMap<u64, Entry>,
    stored_bytes: usize,
    clock: u64,
    moves: Vec<Move>,
}

impl PrefixCache {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            tree: Tree::new(),
            free_pages: (0..capacity.pages as u32).rev().collect(),
            free_slots: (0..capacity.slots).rev().collect(),
            idle: BTreeMap::new(),
            stored: BTreeMap::new(),
            stored_bytes: 0,
            clock: 0,
            moves: Vec::new(),
        }
    }

    /// Forgets everything, leases included.
    pub fn clear(&mut self) {
        *self = Self { moves: vec![Move::ForgetAll], ..Self::new(self.capacity) };
    }

    pub fn take_moves(&mut self) -> Vec<Move> {
        std::mem::take(&mut self.moves)
    }

    pub fn free_slots(&self) -> usize {
        self.free_slots.len()
    }

    pub fn free_pages(&self) -> usize {
        self.free_pages.len()
    }

    /// Those that hold a prefix which nobody uses now.
    pub fn idle_pages(&self) -> usize {
        self.idle.len()
    }

    pub fn stored_bytes(&self) -> usize {
        self.stored_bytes
    }

    pub fn takes_snapshots(&self) -> bool {
        self.capacity.slot_bytes > 0 && self.capacity.slot_bytes + ENTRY_BYTES <= self.capacity.host_bytes
    }

    /// Whether one sequence can ever go on from another's prefix.
    pub fn can_share(&self) -> bool {
        self.capacity.slot_bytes == 0 || self.takes_snapshots()
    }

    /// How many of `tokens` need not be computed.
    pub fn reusable(&self, tokens: &[u32]) -> usize {
        self.resumable(&self.find(tokens)) * self.capacity.page_rows
    }

    /// A slot and pages for all of `tokens`, if that leaves `spare` pages to others.
    pub fn acquire(&mut self, tokens: &[u32], spare: usize, reuses: bool) -> Option<Lease> {
        let page_rows = self.capacity.page_rows;
        let mut path = if reuses { self.find(tokens) } else { Vec::new() };
        let matched = path.len() * page_rows;
        path.truncate(self.resumable(&path));
        let count = tokens.len().div_ceil(page_rows);
        let already_held = path.iter().filter(|&&node| self.tree[node].users > 0).count();
        if count - already_held + spare > self.free_pages() + self.idle_pages() {
            return None;
        }
        let slot = self.free_slots.pop()?;

        // All of the path is secured before any page is taken, since that may evict.
        path.iter().for_each(|&node| self.use_node(node));
        if let Some(&node) = path.last() {
            self.restore_snapshot(node, slot);
        }
        let mut pages = Vec::new();
        for index in 0..count {
            pages.push(match path.get(index).map(|&node| (node, self.tree[node].place)) {
                Some((_, Place::Device(page))) => page,
                Some((node, Place::Host(Stored { key, .. }))) => {
                    let page = self.take_page()?;
                    self.moves.extend([Move::Restore { key, to: Unit::Page(page) }, Move::Forget(key)]);
                    self.tree[node].place = Place::Device(page);
                    page
                }
                None => self.take_page()?,
            });
        }
        Some(Lease { slot, pages, reused: path.len() * page_rows, matched, path, reply_snapshot: None })
    }

    /// Gives `lease` room for `tokens`, as far as that leaves `spare` pages to others. Returns whether it has it.
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize, spare: usize) -> bool {
        while lease.pages.len() * self.capacity.page_rows < tokens {
            let has_enough = self.free_pages() + self.idle_pages() > spare;
            let Some(page) = has_enough.then(|| self.take_page()).flatten() else { return false };
            lease.pages.push(page);
        }
        true
    }

    /// Offers the full pages of the `computed` tokens to others. Their passes need only have been submitted.
    pub fn publish(&mut self, lease: &mut Lease, computed: &[u32]) {
        for (index, tokens) in computed.chunks_exact(self.capacity.page_rows).enumerate().skip(lease.path.len()) {
            let parent = lease.path.last().copied().unwrap_or(Tree::ROOT);
            let own = lease.pages[index];
            let Some(node) = self.tree.child(parent, tokens) else {
                lease.path.push(self.tree.insert(parent, tokens, own));
                continue;
            };
            // Another sequence has computed the same, and one page is enough.
            self.use_node(node);
            lease.path.push(node);
            match self.tree[node].place {
                Place::Device(page) => {
                    lease.pages[index] = page;
                    self.free_pages.push(own);
                }
                Place::Host(Stored { key, .. }) => {
                    self.tree[node].place = Place::Device(own);
                    self.moves.push(Move::Forget(key));
                }
            }
        }
    }

    /// Saves the lease's slot, which must be at the end of the pages that it has published.
    pub fn snapshot(&mut self, lease: &Lease) {
        let Some(&node) = lease.path.last().filter(|&&node| self.tree[node].snapshot.is_none()) else { return };
        self.tree[node].snapshot = self.store(Entry::Snapshot(node), Unit::Slot(lease.slot));
    }

    /// The same, in place of the last one that was taken this way. A long reply would crowd out all others.
    pub fn move_reply_snapshot(&mut self, lease: &mut Lease) {
        let Some(&node) = lease.path.last().filter(|&&node| self.tree[node].snapshot.is_none()) else { return };
        if let Some(stored) = lease.reply_snapshot.replace(node).and_then(|last| self.tree[last].snapshot.take()) {
            self.forget(stored);
        }
        self.snapshot(lease);
    }

    pub fn release(&mut self, Lease { slot, pages, path, .. }: Lease) {
        self.free_slots.push(slot);
        self.free_pages.extend(&pages[path.len()..]);
        // The end of a prefix is of use to the fewest, and so goes first.
        for &id in path.iter().rev() {
            let now = self.tick();
            let node = &mut self.tree[id];
            node.users -= 1;
            if node.users == 0 {
                node.idle_since = now;
                self.idle.insert(now, id);
            }
        }
    }

    /// The nodes of the longest cached prefix. The last token is always computed, for its logits.
    fn find(&self, tokens: &[u32]) -> Vec<NodeId> {
        self.tree.path(tokens[..tokens.len() - 1].chunks_exact(self.capacity.page_rows))
    }

    /// After how many nodes of `path` a sequence can go on.
    fn resumable(&self, path: &[NodeId]) -> usize {
        let can_go_on = |&node: &NodeId| self.capacity.slot_bytes == 0 || self.tree[node].snapshot.is_some();
        path.iter().rposition(can_go_on).map_or(0, |last| last + 1)
    }

    /// Keeps a node from eviction. If it is in the host store, the caller gives it a page.
    fn use_node(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        node.users += 1;
        match node.place {
            Place::Device(_) if node.users == 1 => drop(self.idle.remove(&node.idle_since)),
            Place::Device(_) => {}
            Place::Host(stored) => self.unlist(stored),
        }
    }

    fn restore_snapshot(&mut self, node: NodeId, slot: usize) {
        let Some(Stored { key, used }) = self.tree[node].snapshot else { return };
        self.moves.push(Move::Restore { key, to: Unit::Slot(slot) });
        let now = self.tick();
        self.stored.remove(&used);
        self.stored.insert(now, Entry::Snapshot(node));
        self.tree[node].snapshot = Some(Stored { key, used: now });
    }

    fn take_page(&mut self) -> Option<u32> {
        if let Some(page) = self.free_pages.pop() {
            return Some(page);
        }
        let (_, node) = self.idle.pop_first()?;
        let Place::Device(page) = self.tree[node].place else { unreachable!("an idle node has a page") };
        match self.store(Entry::Page(node), Unit::Page(page)) {
            Some(stored) => self.tree[node].place = Place::Host(stored),
            None => self.drop_with_descendants(node),
        }
        Some(page)
    }

    /// Makes room in the host store, unless it is too small altogether, and saves there.
    fn store(&mut self, entry: Entry, from: Unit) -> Option<Stored> {
        let bytes = self.bytes(entry);
        let room = self.capacity.host_bytes.checked_sub(bytes)?;
        while self.stored_bytes > room {
            match *self.stored.first_key_value()?.1 {
                Entry::Page(node) => self.drop_with_descendants(node),
                Entry::Snapshot(node) => {
                    let snapshot = self.tree[node].snapshot.take()?;
                    self.forget(snapshot);
                }
            }
        }
        let key = self.tick();
        self.moves.push(Move::Save { from, key });
        self.stored.insert(key, entry);
        self.stored_bytes += bytes;
        Some(Stored { key, used: key })
    }

    /// Children are evicted before their parents, so no descendant has a page.
    fn drop_with_descendants(&mut self, node: NodeId) {
        for dropped in self.tree.remove(node) {
            if let Place::Host(stored) = dropped.place {
                self.forget(stored);
            }
            dropped.snapshot.into_iter().for_each(|stored| self.forget(stored));
        }
    }

    fn forget(&mut self, stored: Stored) {
        self.unlist(stored);
        self.moves.push(Move::Forget(stored.key));
    }

    fn unlist(&mut self, stored: Stored) {
        self.stored_bytes -= self.stored.remove(&stored.used).map_or(0, |entry| self.bytes(entry));
    }

    fn bytes(&self, entry: Entry) -> usize {
        match entry {
            Entry::Page(_) => self.capacity.page_bytes + ENTRY_BYTES,
            Entry::Snapshot(_) => self.capacity.slot_bytes + ENTRY_BYTES,
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
