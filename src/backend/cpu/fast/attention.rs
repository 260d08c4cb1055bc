//! Shares attention among the threads.

use super::Context;
use crate::{
    backend::cpu::{
        cache::{Filled, first_seen},
        kernels::{Attend, Head, MAX_QUERIES},
    },
    graph::Heads,
};

/// Multiply-adds of scores that are worth a thread.
const SHARE: usize = 8192;

pub(super) fn attend(cx: Context, q: &[f32], heads: Heads, cache: &Filled<'_>, out: &mut [f32]) {
    let &Filled { ref keys, ref values, cache_type, row_bytes, ref tokens } = cache;
    let group = heads.queries / heads.keys;
    let scales_at = heads.cache_width() * cache_type.bits() / 8;

    // Heads that share keys go together, as long as that leaves enough shares.
    let enough = |together: usize| q.len() / heads.size / together >= 2 * cx.team.threads;
    let together = (2..=MAX_QUERIES).rfind(|&it| group.is_multiple_of(it) && enough(it)).unwrap_or(1);
    let seen = |position: usize| first_seen(heads, position)..position + 1;
    let shares = q.chunks(together * heads.size).zip(out.chunks_mut(together * heads.size)).enumerate();
    let most_seen = tokens.iter().map(|&(position, _)| seen(position).len()).max().unwrap_or(0);
    // The last tokens see the most, so they go first.
    cx.team.each(shares.len().min(most_seen * q.len() / SHARE), shares.rev(), |(share, (queries, out))| {
        let (position, rows) = tokens[share * together / heads.queries];
        let key_head = share * together % heads.queries / group;
        let columns = key_head * heads.size..(key_head + 1) * heads.size;
        let head = Head { keys, values, rows, row_bytes, cache_type, scales_at, columns };
        Attend { head, positions: seen(position), scale: heads.scale, queries, out }.run(cx.isa);
    });
}
