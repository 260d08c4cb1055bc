//! Shares attention among the threads.

use super::Context;
use crate::{
    backend::{
        Span,
        cpu::{
            cache::{Filled, score_scale},
            kernels::{self, AttendPrompt, Head, MAX_QUERIES, PROMPT_QUERIES, Query, ScoreBlocks},
            reference::{Queries, best_blocks},
        },
    },
    graph::{Attend, Heads, SelectBlocks},
};

/// Multiply-adds of scores that are worth a thread.
const SHARE: usize = 8192;
/// Blocks that one thread scores at a time, where there is only one token to share out.
const BLOCKS_A_SHARE: usize = 256;
/// From so many tokens of one sequence on, it pays to give each query a lane.
const PROMPT_TOKENS: usize = 8;

/// One thread's work at a time.
enum Share<'a> {
    Token(kernels::Attend<'a>),
    Prompt(AttendPrompt<'a>),
}

/// What all shares of a step have in common.
struct Inputs<'a> {
    attend: &'a Attend,
    queries: &'a Queries<'a>,
    cache: &'a Filled<'a>,
}

pub(super) fn attend(
    cx: Context,
    attend: &Attend,
    queries: &Queries<'_>,
    cache: &Filled<'_>,
    spans: &[Span],
    out: &mut [f32],
) {
    let inputs = Inputs { attend, queries, cache };
    let heads = attend.heads;
    let group = heads.queries / heads.keys;
    // Heads that share keys go together, as long as that leaves enough shares.
    let enough = |together: usize| queries.q.len() / heads.size / together >= 2 * cx.team.threads;
    let together = (2..=MAX_QUERIES).rfind(|&it| group.is_multiple_of(it) && enough(it)).unwrap_or(1);

    let mut shares = Vec::new();
    let mut rows = out.chunks_mut(heads.queries * attend.value_size()).enumerate();
    for span in spans {
        let rows = rows.by_ref().take(span.rows);
        // In sparse attention each token sees keys of its own.
        if span.rows >= PROMPT_TOKENS && queries.blocks.is_none() {
            shares.extend(inputs.share_prompt(rows));
        } else {
            rows.for_each(|(token, out)| shares.extend(inputs.share_token(token, together, out)));
        }
    }
    let most_seen = (0..cache.tokens.len()).map(|token| queries.seen(attend, cache, token).count()).max().unwrap_or(0);
    // The last tokens see the most, so they go first.
    cx.team.each(
        shares.len().min(most_seen * queries.q.len() / SHARE),
        shares.into_iter().rev(),
        |share| match share {
            Share::Token(kernel) => kernel.run(cx.isa),
            Share::Prompt(kernel) => kernel.run(cx.isa),
        },
    );
}

impl<'a> Inputs<'a> {
    /// The queries of so many heads of a token, from the `first` on.
    fn query_heads(&self, token: usize, first: usize, count: usize) -> &'a [f32] {
        let heads = self.attend.heads;
        &self.queries.q[(token * heads.queries + first) * heads.size..][..count * heads.size]
    }

    /// Shares of so many heads `together`. `out` is the token's row.
    fn share_token(&self, token: usize, together: usize, out: &'a mut [f32]) -> impl Iterator<Item = Share<'a>> {
        let &Self { attend, queries, cache } = self;
        let group = attend.heads.queries / attend.heads.keys;
        out.chunks_mut(together * attend.value_size()).zip((0..).step_by(together)).map(move |(out, first_head)| {
            Share::Token(kernels::Attend {
                head: head(cache, attend.heads, token, first_head / group),
                seen: queries.seen(attend, cache, token),
                scale: score_scale(attend, cache.tokens[token].0),
                soft_cap: attend.form.soft_cap,
                sinks: queries.sinks.map_or(&[], |sinks| &sinks[first_head..][..together]),
                queries: self.query_heads(token, first_head, together),
                out,
            })
        })
    }

    /// `rows` are the tokens of one sequence, each with its row of the output.
    fn share_prompt(&self, rows: impl Iterator<Item = (usize, &'a mut [f32])>) -> impl Iterator<Item = Share<'a>> {
        let &Self { attend, queries, cache } = self;
        let group = attend.heads.queries / attend.heads.keys;
        let mut by_key_head = Vec::from_iter((0..attend.heads.keys).map(|_| Vec::<AttendPrompt<'a>>::new()));
        for (token, out) in rows {
            let position = cache.tokens[token].0;
            let seen = queries.seen(attend, cache, token).position(0)..position + 1;
            let scale = score_scale(attend, position);
            for (index, out) in out.chunks_mut(attend.value_size()).enumerate() {
                let sink = queries.sinks.map(|sinks| sinks[index]);
                let query = Query { numbers: self.query_heads(token, index, 1), seen: seen.clone(), scale, sink, out };
                let shares = &mut by_key_head[index / group];
                match shares.last_mut().filter(|last| last.queries.len() < PROMPT_QUERIES) {
                    Some(last) => last.queries.push(query),
                    None => shares.push(AttendPrompt {
                        head: head(cache, attend.heads, token, index / group),
                        soft_cap: attend.form.soft_cap,
                        queries: vec![query],
                    }),
                }
            }
        }
        by_key_head.into_iter().flatten().map(Share::Prompt)
    }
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
