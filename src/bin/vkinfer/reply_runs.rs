//! Timed replies to a real prompt, for `bench --reply-to`. Only such text shows what drafts are worth.

use std::{num::NonZeroUsize, time::Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use vkinfer::{DraftStats, Engine, GenerateOptions, Request, Sampling};

use crate::{
    drafts,
    generation::Generation,
    terminal::{self, out},
};

#[derive(Serialize)]
struct Report {
    n_prompt: usize,
    /// The tokens of one reply, on average.
    n_gen: usize,
    repetitions: NonZeroUsize,
    decode_tps: f64,
    tokens_a_pass: Option<f64>,
    /// The share of the drafted tokens that were right.
    acceptance: Option<f64>,
}

/// Each reply takes the likeliest tokens, up to `most_tokens`.
pub fn report(
    engine: &mut Engine,
    prompt: &[u32],
    most_tokens: usize,
    repetitions: NonZeroUsize,
    json: bool,
) -> Result<()> {
    let mut options = GenerateOptions::default();
    options.sampling = Sampling::greedy();
    options.max_tokens = Some(most_tokens);
    let mut reply = || -> Result<(DraftStats, f64)> {
        let mut generation = Generation::start(engine, Request::new(prompt.to_vec(), options.clone()), || true)?;
        let start = Instant::now();
        generation.by_ref().try_for_each(|piece| piece.map(drop))?;
        Ok((generation.drafts, start.elapsed().as_secs_f64()))
    };
    // It compiles the kernels.
    reply()?;
    let mut total = DraftStats::default();
    let mut seconds = 0.0;
    for _ in 0..repetitions.get() {
        let (stats, time) = reply()?;
        ensure!(
            stats.passes > 1,
            "the reply ends with its first token, which leaves nothing to time; give another prompt"
        );
        // The first token comes from the prompt's own pass.
        total.tokens += stats.tokens - 1;
        total.passes += stats.passes - 1;
        total.drafted += stats.drafted;
        total.accepted += stats.accepted;
        seconds += time;
    }
    let report = Report {
        n_prompt: prompt.len(),
        n_gen: total.tokens / repetitions + 1,
        repetitions,
        decode_tps: total.tokens as f64 / seconds,
        tokens_a_pass: total.tokens_a_pass(),
        acceptance: total.acceptance(),
    };
    if json {
        return terminal::json(&report);
    }
    let Report { n_prompt, n_gen, decode_tps, .. } = report;
    Ok(out!("reply of {n_gen} to a prompt of {n_prompt}: {decode_tps:.2} tokens/s, {}", drafts::describe(&total))?)
}
