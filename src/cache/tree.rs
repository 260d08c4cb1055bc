//! A tree of prefixes, with a node for each full page of tokens.

use std::{
    collections::HashMap,
    ops::{Index, IndexMut},
};

use super::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeId(u64);

/// Something in the host store.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub key: Key,
    /// When it was last used.
    pub used: u64,
}

/// Where a node's keys and values are.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Device(u32),
    Host(Stored),
}

pub(super) struct Node {
    parent: NodeId,
    tokens: Box<[u32]>,
    children: HashMap<Box<[u32]>, NodeId>,
    pub place: Place,
    /// Of a slot after the node's last token.
    pub snapshot: Option<Stored>,
    /// The running sequences whose prefix it is in.
    pub users: usize,
    pub idle_since: u64,
}

pub(super) struct Tree {
    nodes: HashMap<NodeId, Node>,
    next_id: u64,
}

impl Tree {
    /// The empty prefix, whose page means nothing.
    pub const ROOT: NodeId = NodeId(0);

    pub fn new() -> Self {
        Self { nodes: HashMap::from([(Self::ROOT, Node::new(Self::ROOT, &[], 0))]), next_id: 1 }
    }

    pub fn child(&self, parent: NodeId, tokens: &[u32]) -> Option<NodeId> {
        self[parent].children.get(tokens).copied()
    }

    /// The nodes of as many of these pages as it has.
    pub fn path<'a>(&self, pages: impl Iterator<Item = &'a [u32]>) -> Vec<NodeId> {
        let descend = |node: &mut NodeId, tokens: &[u32]| self.child(*node, tokens).inspect(|&child| *node = child);
        pages.scan(Self::ROOT, descend).collect()
    }

    /// Adds a node that has one user.
    pub fn insert(&mut self, parent: NodeId, tokens: &[u32], page: u32) -> NodeId {
        let id = NodeId(self.next_id);
        self.next_id += 1;
        self[parent].children.insert(tokens.into(), id);
        self.nodes.insert(id, Node::new(parent, tokens, page));
        id
    }

    /// Takes out a node and all its descendants.
    pub fn remove(&mut self, id: NodeId) -> Vec<Node> {
        let mut removed = Vec::new();
        let mut unvisited = vec![id];
        while let Some(node) = unvisited.pop().and_then(|id| self.nodes.remove(&id)) {
            unvisited.extend(node.children.values());
            removed.push(node);
        }
        self[removed[0].parent].children.remove(&removed[0].tokens);
        removed
    }
}

impl Node {
    fn new(parent: NodeId, tokens: &[u32], page: u32) -> Self {
        let place = Place::Device(page);
        Self { parent, tokens: tokens.into(), children: HashMap::new(), place, snapshot: None, users: 1, idle_since: 0 }
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[&id]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("only the ids of present nodes are kept")
    }
}
