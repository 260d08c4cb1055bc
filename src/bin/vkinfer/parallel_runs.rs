//! Timed runs of several sequences that decode together, for `bench --parallel`.

use std::{collections::BTreeSet, time::Instant};

use anyhow::{Result, ensure};
use vkinfer::{
    Engine, EngineOptions, Event, GenerateOptions, Model, Request, RequestId, Sampling,
    internal::{self, gpu::KernelTime},
};

use crate::{
    args::Gpus,
    runs::{Phase, Runs, take_profiles},
};

/// Each sequence gets so many positions more than it is timed for: some start early, and each has a page to itself.
const SPARE_POSITIONS: usize = 32;

/// Its rate is the sum of all sequences'. Each starts from other `tokens`, so that they share no page or route.
pub fn measure(runs: Runs, sequences: usize, model: &Model, gpus: &Gpus, tokens: &[u32]) -> Result<Phase> {
    let mut options = EngineOptions::default();
    // Moving earlier runs' pages to the host is no part of decoding.
    options.host_cache_bytes = 0;
    let mut engine = model.engine(&options)?;
    let prompt_tokens = runs.depth as usize + 1;
    let needed = sequences.saturating_mul(prompt_tokens + runs.n_gen as usize + SPARE_POSITIONS);
    let context = engine.context();
    ensure!(
        needed <= context,
        "{sequences} sequences need {needed} positions and the context has {context}; raise --ctx-size"
    );

    let mut source = tokens.iter().copied().cycle();
    let mut profiles = Vec::new();
    let mut seconds = 0.0;
    let mut decoded = 0;
    let mut traffic = internal::Traffic::default();
    // The first run warms up.
    for run in 0..=runs.repetitions.get() {
        let prompts = (0..sequences).map(|_| source.by_ref().take(prompt_tokens).collect());
        let ids = start(&mut engine, prompts)?;
        take_profiles(gpus);
        let before = internal::engine_traffic(&engine);
        let started = Instant::now();
        let wanted = sequences * if run == 0 { 2 } else { runs.n_gen as usize };
        let mut count = 0;
        while count < wanted {
            count += step(&mut engine)?.len();
        }
        if run > 0 {
            seconds += started.elapsed().as_secs_f64();
            decoded += count;
            traffic += internal::engine_traffic(&engine) - before;
            add_profiles(&mut profiles, take_profiles(gpus));
        }
        ids.into_iter().for_each(|id| engine.cancel(id));
        // Their last events are of no interest.
        engine.step()?;
    }
    Ok(Phase { profiles, ..Phase::new(decoded, seconds, traffic) })
}

/// The kernels of the prompts between the runs must be left out, so each run is profiled alone.
fn add_profiles(totals: &mut Vec<Vec<KernelTime>>, run: Vec<Vec<KernelTime>>) {
    totals.resize_with(run.len(), Vec::new);
    for (total, profile) in totals.iter_mut().zip(run) {
        for time in profile {
            match total.iter_mut().find(|sum| sum.kernel == time.kernel) {
                Some(sum) => {
                    sum.calls += time.calls;
                    sum.seconds += time.seconds;
                    sum.weight_bytes += time.weight_bytes;
                }
                None => total.push(time),
            }
        }
        total.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    }
}

/// Returns once every sequence is decoding.
fn start(engine: &mut Engine, prompts: impl Iterator<Item = Vec<u32>>) -> Result<BTreeSet<RequestId>> {
    let mut options = GenerateOptions::default();
    options.sampling = Sampling::greedy();
    let mut ids = BTreeSet::new();
    for prompt in prompts {
        let mut request = Request::new(prompt, options.clone());
        request.tokens_only = true;
        ids.insert(engine.add(request)?);
    }
    let mut decoding = BTreeSet::new();
    while decoding != ids {
        decoding.extend(step(engine)?);
    }
    Ok(ids)
}

/// Returns those that got a token.
fn step(engine: &mut Engine) -> Result<Vec<RequestId>> {
    let mut drawn = Vec::new();
    for event in engine.step()? {
        match event {
            Event::Token { request, .. } => drawn.push(request),
            Event::Finished { error: Some(error), .. } => return Err(error.into()),
            Event::Finished { .. } => anyhow::bail!("a sequence ran out of positions; raise --ctx-size"),
            _ => {}
        }
    }
    let is_crowded = !drawn.is_empty() && engine.stats().used_tokens == engine.stats().pool_tokens;
    ensure!(!is_crowded, "the sequences ran out of positions; raise --ctx-size");
    Ok(drawn)
}
