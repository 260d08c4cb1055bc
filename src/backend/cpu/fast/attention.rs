//! Shares attention among the threads.

use super::Context;
use crate::{
    Result,
    backend::{
        Cache, CacheType,
        cpu::{
            cache::{first_seen, store},
            kernels::{Attend, Head, MAX_QUERIES},
        },
    },
    graph::Heads,
};

/// Multiply-adds of scores that are worth a thread.
const SHARE: usize = 8192;

pub(super) fn attend(
    cx: Context,
    [q, k, v]: [&[f32]; 3],
    heads: Heads,
    (cache, cache_type): (&Cache, CacheType),
    position: usize,
    out: &mut [f32],
) -> Result<()> {
    let (width, group) = (heads.cache_width(), heads.queries / heads.keys);
    let row_bytes = cache_type.row_bytes(width);
    let rows = cache.rows(row_bytes);
    let keys = store(&cache.keys, cache_type, width, rows, position, k)?;
    let values = store(&cache.values, cache_type, width, rows, position, v)?;
    let scales_at = width * cache_type.bits() / 8;

    // Heads that share keys go together, as long as that leaves enough shares.
    let enough = |together: usize| q.len() / heads.size / together >= 2 * cx.team.threads;
    let together = (2..=MAX_QUERIES).rfind(|&it| group.is_multiple_of(it) && enough(it)).unwrap_or(1);
    let seen = |position: usize| first_seen(heads, position)..position + 1;
    let shares = q.chunks(together * heads.size).zip(out.chunks_mut(together * heads.size)).enumerate();
    let worth = seen(position + k.len() / width - 1).len() * q.len() / SHARE;
    // The last tokens see the most, so they go first.
    cx.team.each(shares.len().min(worth), shares.rev(), |(share, (queries, out))| {
        let (token, head) = (share * together / heads.queries, share * together % heads.queries / group);
        let columns = head * heads.size..(head + 1) * heads.size;
        let head = Head { keys: &keys, values: &values, rows, row_bytes, cache_type, scales_at, columns };
        Attend { head, positions: seen(position + token), scale: heads.scale, queries, out }.run(cx.isa);
    });
    Ok(())
}
