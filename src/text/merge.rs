//! Merges neighbouring symbols, the best pair first. All of GGUF's vocabularies work this way.

use std::{cmp::Reverse, collections::BinaryHeap};

/// A run of the text, and its token if it has one.
#[derive(Clone, Copy)]
pub(super) struct Symbol {
    pub start: usize,
    pub end: usize,
    pub token: Option<u32>,
}

/// What two symbols become. The lowest rank goes first, and of equals the leftmost.
#[derive(Clone, Copy)]
pub(super) struct Merge {
    pub rank: u32,
    pub token: u32,
}

struct Link {
    symbol: Symbol,
    before: Option<usize>,
    after: usize,
    /// With the symbol after it.
    merge: Option<Merge>,
}

/// Starts from the characters of `text`, and takes time in proportion to n log n.
pub(super) fn merge(
    text: &str,
    token: impl Fn(&str) -> Option<u32>,
    join: impl Fn(Symbol, Symbol) -> Option<Merge>,
) -> impl Iterator<Item = Symbol> {
    let mut links = Vec::from_iter(text.char_indices().enumerate().map(|(index, (start, letter))| {
        let end = start + letter.len_utf8();
        let symbol = Symbol { start, end, token: token(&text[start..end]) };
        Link { symbol, before: index.checked_sub(1), after: index + 1, merge: None }
    }));
    let offer = |links: &mut [Link], left: usize| {
        links[left].merge = links.get(links[left].after).and_then(|right| join(links[left].symbol, right.symbol));
        links[left].merge.map(|merge| Reverse((merge.rank, left)))
    };
    let mut queue = BinaryHeap::from_iter((0..links.len()).filter_map(|left| offer(&mut links, left)));
    while let Some(Reverse((rank, left))) = queue.pop() {
        // An offer lapses when either side merges with something else.
        let Some(merge) = links[left].merge.filter(|merge| merge.rank == rank) else { continue };
        let right = links[left].after;
        links[right].merge = None;
        links[left].symbol = Symbol { end: links[right].symbol.end, token: Some(merge.token), ..links[left].symbol };
        let after = links[right].after;
        links[left].after = after;
        if let Some(next) = links.get_mut(after) {
            next.before = Some(left);
        }
        let changed = [links[left].before, Some(left)];
        queue.extend(changed.into_iter().filter_map(|left| offer(&mut links, left?)));
    }
    let mut next = 0;
    std::iter::from_fn(move || {
        let link = links.get(next)?;
        next = link.after;
        Some(link.symbol)
    })
}
