//! Timed runs of prefill and of decoding, for `bench` and `report`.

use std::{num::NonZeroUsize, time::Instant};

use anyhow::{Result, ensure};
use vkinfer::{
    Error, Model, Sampler, Sampling, Session,
    internal::{self, Traffic, gpu::KernelTime},
};

use crate::args::Gpus;

/// More than this many tokens would take days, and gigabytes to list.
const MOST_TOKENS: usize = 1 << 28;

#[derive(clap::Args, Clone, Copy)]
pub struct Runs {
    /// Tokens of the prompt; 0 skips it
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512)]
    pub n_prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    pub n_gen: u32,
    /// Tokens already in the context before each
    #[arg(short = 'd', long, visible_alias = "n-depth", value_name = "N", default_value_t = 0)]
    pub depth: u32,
    /// Timed runs, after one to warm up
    #[arg(short, long, value_name = "N", default_value = "3")]
    pub repetitions: NonZeroUsize,
}

/// The timed runs of prefill or of decoding.
#[derive(Default)]
pub struct Phase {
    pub tps: Option<f64>,
    /// Of weights, for each token.
    pub uploaded_bytes: Option<usize>,
    pub hit_rate: Option<f64>,
    /// For each GPU.
    pub profiles: Vec<Vec<KernelTime>>,
}

impl Phase {
    pub fn new(tokens: usize, seconds: f64, traffic: Traffic) -> Self {
        Self {
            tps: Some(tokens as f64 / seconds),
            uploaded_bytes: Some(traffic.uploaded_bytes / tokens),
            hit_rate: (traffic.expert_lookups > 0).then(|| traffic.expert_hits as f64 / traffic.expert_lookups as f64),
            profiles: Vec::new(),
        }
    }
}

impl Runs {
    /// The tokens before the runs, and then those of each run. A run has its own, or an expert cache
    /// would know them already.
    pub fn tokens_needed(&self) -> Result<usize> {
        let runs = self.repetitions.get().saturating_add(1);
        let needed = runs.saturating_mul(self.longest()).saturating_add(self.depth as usize);
        ensure!(needed < MOST_TOKENS, "the benchmark would take over {MOST_TOKENS} tokens; lower -p, -n, -d or -r");
        Ok(needed)
    }

    pub fn random_tokens(&self, vocabulary: usize) -> Result<Vec<u32>> {
        let mut random = fastrand::Rng::with_seed(1);
        Ok((0..self.tokens_needed()?).map(|_| random.u32(..vocabulary as u32)).collect())
    }

    /// Times prefill, and then decoding.
    pub fn measure(&self, model: &Model, gpus: &Gpus, tokens: &[u32]) -> Result<[Phase; 2]> {
        let mut session = model.session()?;
        let needed = self.depth as usize + self.longest();
        let context = session.context();
        ensure!(
            needed <= context,
            "the benchmark needs {needed} positions and the context has {context}; raise --ctx-size"
        );
        let (before, tokens) = tokens.split_at(self.depth as usize);
        session.feed(before)?;
        let prefill = self.phase(&mut session, gpus, tokens, self.n_prompt as usize, self.n_prompt as usize)?;
        let decode = self.phase(&mut session, gpus, tokens, self.n_gen as usize, 1)?;
        Ok([prefill, decode])
    }

    fn longest(&self) -> usize {
        self.n_prompt.max(self.n_gen) as usize
    }

    /// Runs of `count` tokens, which choose a token after every `step` of them.
    fn phase(&self, session: &mut Session, gpus: &Gpus, tokens: &[u32], count: usize, step: usize) -> Result<Phase> {
        if count == 0 {
            return Ok(Phase::default());
        }
        let mut greedy = Sampler::new(&Sampling::greedy())?;
        let mut run = |session: &mut Session, tokens: &[u32]| -> Result<f64, Error> {
            session.rewind(self.depth as usize);
            // Recurrent layers cannot go back, so the tokens before the run may have to be computed again.
            session.feed(&[])?;
            let start = Instant::now();
            for tokens in tokens.chunks(step) {
                session.feed(tokens)?;
                session.sample(&mut greedy)?;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        run(session, &tokens[..step])?;
        take_profiles(gpus);
        let timed = &tokens[step..][..self.repetitions.get() * count];
        let before = internal::traffic(session);
        let seconds = timed.chunks(count).map(|tokens| run(session, tokens)).sum::<Result<f64, _>>()?;
        Ok(Phase {
            profiles: take_profiles(gpus),
            ..Phase::new(timed.len(), seconds, internal::traffic(session) - before)
        })
    }
}

pub fn take_profiles(gpus: &Gpus) -> Vec<Vec<KernelTime>> {
    gpus.iter().map(|gpu| internal::gpu::take_profile(gpu)).collect()
}
