//! Shares attention among the threads.

use super::Context;
use crate::{
    backend::cpu::{
        cache::{Filled, score_scale},
        kernels::{self, Head, MAX_QUERIES, ScoreBlocks},
        reference::{Queries, best_blocks},
    },
    graph::{Attend, Heads, SelectBlocks},
};

/// Multiply-adds of scores that are worth a thread.
const SHARE: usize = 8192;
/// Blocks that one thread scores at a time, where there is only one token to share out.
const BLOCKS_A_SHARE: usize = 256;

pub(super) fn attend(cx: Context, attend: &Attend, queries: &Queries<'_>, cache: &Filled<'_>, out: &mut [f32]) {
    let heads = attend.heads;
    let group = heads.queries / heads.keys;
    let q = queries.q;

    // Heads that share keys go together, as long as that leaves enough shares.
    let enough = |together: usize| q.len() / heads.size / together >= 2 * cx.team.threads;
    let together = (2..=MAX_QUERIES).rfind(|&it| group.is_multiple_of(it) && enough(it)).unwrap_or(1);
    let shares = q.chunks(together * heads.size).zip(out.chunks_mut(together * attend.value_size())).enumerate();
    let most_seen = (0..cache.tokens.len()).map(|token| queries.seen(attend, cache, token).count()).max().unwrap_or(0);
    // The last tokens see the most, so they go first.
    cx.team.each(shares.len().min(most_seen * q.len() / SHARE), shares.rev(), |(share, (own_queries, out))| {
        let token = share * together / heads.queries;
        let first_head = share * together % heads.queries;
        let kernel = kernels::Attend {
            head: head(cache, heads, token, first_head / group),
            seen: queries.seen(attend, cache, token),
            scale: score_scale(attend, cache.tokens[token].0),
            soft_cap: attend.form.soft_cap,
            sinks: queries.sinks.map_or(&[], |sinks| &sinks[first_head..][..together]),
            queries: own_queries,
            out,
        };
        kernel.run(cx.isa);
    });
}

pub(super) fn select_blocks(cx: Context, select: &SelectBlocks, q: &[f32], cache: &Filled<'_>, out: &mut [f32]) {
    let &SelectBlocks { heads, block_rows, count, .. } = select;
    let rows = q.chunks(heads.queries * heads.size).zip(out.chunks_mut(count)).enumerate();
    let is_alone = rows.len() == 1;
    cx.team.each(rows.len(), rows, |(token, (queries, out))| {
        let mut scores = vec![0.0; (cache.tokens[token].0 + 1) / block_rows];
        // Until there are more blocks than it takes, their scores do not matter.
        if scores.len() > count {
            let shares = scores.chunks_mut(BLOCKS_A_SHARE).enumerate();
            cx.team.each(if is_alone { shares.len() } else { 1 }, shares, |(share, scores)| {
                let head = head(cache, heads, token, 0);
                ScoreBlocks { head, block_rows, first: share * BLOCKS_A_SHARE, queries, scores }.run(cx.isa);
            });
        }
        best_blocks(&scores, out);
    });
}

fn head<'a>(cache: &'a Filled<'_>, heads: Heads, token: usize, key_head: usize) -> Head<'a> {
    Head {
        keys: &cache.keys,
        values: cache.values(),
        rows: cache.tokens[token].1,
        row_bytes: cache.row_bytes,
        cache_type: cache.cache_type,
        scales_at: heads.cache_width() * cache.cache_type.bits() / 8,
        columns: key_head * heads.size..(key_head + 1) * heads.size,
    }
}
