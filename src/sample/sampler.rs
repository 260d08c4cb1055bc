//! Draws a token from logits.

use std::collections::BTreeMap;

use super::likeliest::{find_likeliest, keep_likeliest, likeliest_first};
use crate::{Result, error::require, graph::MAX_TOP_K};

/// How tokens are drawn. The bias applies first, then the penalties, top-k, top-p, min-p, and then the temperature.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// Higher is more varied. Zero always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this. One keeps all.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest. Zero keeps all.
    pub min_p: f32,
    /// Divides the logit of a recent token, or multiplies it if it is negative. One changes nothing.
    pub repeat_penalty: f32,
    /// Is taken from the logit of a recent token.
    pub presence_penalty: f32,
    /// Is taken from the logit of a recent token, for each time that it came.
    pub frequency_penalty: f32,
    /// How many of the last tokens are recent, the prompt's included.
    pub penalty_window: usize,
    /// Tokens, each with what is added to its logit. Minus infinity forbids one.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes the draws repeat. By default they differ from run to run.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_window: 64,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty, .. } = *self;
        require!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be zero or more, not {temperature}"
        );
        require!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        require!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        // The bounds are far beyond any use, and keep the logits finite.
        require!(
            (0.001..=1000.0).contains(&repeat_penalty),
            "the repeat penalty must be from 0.001 to 1000, not {repeat_penalty}"
        );
        for (name, penalty) in [("presence", presence_penalty), ("frequency", frequency_penalty)] {
            require!(penalty.abs() <= 1000.0, "the {name} penalty must be from -1000 to 1000, not {penalty}");
        }
        for &(token, bias) in &self.logit_bias {
            require!(bias <= 1e6, "the logit bias of token {token} must be at most a million, not {bias}");
        }
        Ok(())
    }

    fn penalises(&self) -> bool {
        let is_neutral = self.repeat_penalty == 1.0 && self.presence_penalty == 0.0 && self.frequency_penalty == 0.0;
        self.penalty_window > 0 && !is_neutral
    }

    fn penalised(&self, logit: f32, count: usize) -> f32 {
        let scaled = if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty };
        scaled - self.presence_penalty - self.frequency_penalty * count as f32
    }
}

/// A [`Sampling`] with its random state.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
    /// Tokens and their logits. Kept to save an allocation for each token.
    kept: Vec<(u32, f32)>,
}

impl Sampler {
    /// Fails if a setting is out of range.
    pub fn new(settings: &Sampling) -> Result<Self> {
        settings.check()?;
        let random = settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Self { settings: settings.clone(), random, kept: Vec::new() })
    }

    /// Draws an index of `logits`, with no penalties.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.sample_after(&[], logits)
    }

    /// Draws an index of `logits`, with the penalties for the `tokens` so far.
    pub fn sample_after(&mut self, tokens: &[u32], logits: &[f32]) -> Result<u32> {
        require!(!logits.is_empty(), "there are no logits to sample from");
        super::check_finite(logits)?;
        self.sample_allowed(tokens, &mut logits.to_vec())
    }

    /// The same, for logits in which minus infinity forbids a token. It leaves them biased and penalised.
    pub(crate) fn sample_allowed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<u32> {
        for &(token, bias) in &self.settings.logit_bias {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        if self.settings.penalises() {
            let mut counts = BTreeMap::<usize, usize>::new();
            for &token in tokens.iter().rev().take(self.settings.penalty_window) {
                *counts.entry(token as usize).or_default() += 1;
            }
            for (&token, &count) in counts.range(..logits.len()) {
                logits[token] = self.settings.penalised(logits[token], count);
            }
        }
        find_likeliest(logits, self.top_k().unwrap_or(usize::MAX), &mut self.kept);
        // A rule may leave infinity.
        self.kept.iter_mut().for_each(|(_, logit)| *logit = logit.min(f32::MAX));
        require!(!self.kept.is_empty(), "the grammar, the rule and the logit bias leave no token; allow more");
        Ok(self.draw_kept())
    }

    /// How many of the likeliest tokens can be drawn at all, if they are few enough for a device to select.
    /// A bias and penalties change which those are.
    pub(crate) fn candidates(&self) -> Option<usize> {
        let changes_logits = self.settings.penalises() || self.has_bias();
        self.top_k().filter(|&count| count <= MAX_TOP_K && !changes_logits)
    }

    pub(crate) fn has_bias(&self) -> bool {
        !self.settings.logit_bias.is_empty()
    }

    fn top_k(&self) -> Option<usize> {
        if self.settings.temperature == 0.0 { Some(1) } else { Some(self.settings.top_k).filter(|&count| count > 0) }
    }

    /// Draws from at least one candidate, each as its logit and then its token.
    pub(crate) fn draw(&mut self, candidates: &[f32]) -> Result<u32> {
        super::check_finite(candidates)?;
        self.kept.clear();
        self.kept.extend(candidates.chunks(2).map(|pair| (pair[1] as u32, pair[0])));
        Ok(self.draw_kept())
    }

    fn draw_kept(&mut self) -> u32 {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let limit = self.top_k();
        let kept = &mut self.kept;
        keep_likeliest(kept, limit.unwrap_or(usize::MAX));
        let peak = kept.iter().map(|it| it.1).fold(f32::MIN, f32::max);
        let weight = |&(_, logit): &(u32, f32), temperature: f32| f64::from((logit - peak) / temperature).exp();
        let total: Option<f64> = (top_p < 1.0).then(|| kept.iter().map(|it| weight(it, 1.0)).sum());
        // Min-p cuts the same tail before top-p as after it, and leaves far less to sort.
        let lowest = f64::from(min_p).ln();
        kept.retain(|&(_, logit)| f64::from(logit - peak) >= lowest);
        kept.sort_unstable_by(likeliest_first);
        if temperature == 0.0 {
            return kept[0].0;
        }
        if let Some(total) = total {
            kept.truncate(1 + index_reaching(kept.iter().map(|it| weight(it, 1.0)), f64::from(top_p) * total));
        }
        let weights = || kept.iter().map(|it| weight(it, temperature));
        kept[index_reaching(weights(), self.random.f64() * weights().sum::<f64>())].0
    }
}

/// The first index at which the running sum reaches `goal`, or else the last.
fn index_reaching(weights: impl ExactSizeIterator<Item = f64>, goal: f64) -> usize {
    let last = weights.len() - 1;
    let mut sum = 0.0;
    let reached = weights.into_iter().position(|weight| {
        sum += weight;
        sum >= goal
    });
    reached.unwrap_or(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Sampling = Sampling {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        penalty_window: 64,
        logit_bias: Vec::new(),
        seed: Some(1),
    };

    fn assert_frequencies(settings: Sampling, expected: [f64; 4]) {
        let logits = [0.15f32, 0.5, 0.05, 0.3].map(f32::ln);
        let mut sampler = Sampler::new(&settings).unwrap();
        let mut counts = [0.0; 4];
        (0..20_000).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1.0 / 20_000.0);
        let total: f64 = expected.iter().sum();
        for (found, expected) in counts.into_iter().zip(expected) {
            assert!((found - expected / total).abs() < 0.015 && (found == 0.0) == (expected == 0.0), "{counts:?}");
        }
    }

    #[test]
    fn each_filter_leaves_the_distribution_that_it_defines() {
        assert_frequencies(ALL, [0.15, 0.5, 0.05, 0.3]);
        assert_frequencies(Sampling { temperature: 0.5, ..ALL }, [0.0225, 0.25, 0.0025, 0.09]);
        assert_frequencies(Sampling { temperature: 0.0, ..ALL }, [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(Sampling { top_k: 2, ..ALL }, [0.0, 0.5, 0.0, 0.3]);
        assert_frequencies(Sampling { top_p: 0.81, ..ALL }, [0.15, 0.5, 0.0, 0.3]);
        assert_frequencies(Sampling { top_p: 0.0, ..ALL }, [0.0, 1.0, 0.0, 0.0]);
        assert_frequencies(Sampling { min_p: 0.2, ..ALL }, [0.15, 0.5, 0.0, 0.3]);
        // Top-p sees the probabilities that top-k left: 0.5 / 0.8 is already over 0.6.
        assert_frequencies(Sampling { top_k: 2, top_p: 0.6, ..ALL }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn each_penalty_lowers_recent_tokens_by_its_formula() {
        let greedy = || Sampling { temperature: 0.0, ..ALL };
        // Token 0 came twice, and is penalised to `expected`. A rival just above that wins, and one just below loses.
        for (settings, logit, expected) in [
            (Sampling { repeat_penalty: 2.0, ..greedy() }, 3.0, 1.5),
            (Sampling { repeat_penalty: 2.0, ..greedy() }, -3.0, -6.0),
            (Sampling { presence_penalty: 0.5, ..greedy() }, 3.0, 2.5),
            (Sampling { frequency_penalty: 0.5, ..greedy() }, 3.0, 2.0),
            (Sampling { frequency_penalty: 0.5, penalty_window: 2, ..greedy() }, 3.0, 2.5),
            (Sampling { repeat_penalty: 2.0, penalty_window: 1, ..greedy() }, 3.0, 3.0),
            (Sampling { logit_bias: vec![(0, -1.0)], repeat_penalty: 2.0, ..greedy() }, 3.0, 1.0),
        ] {
            let mut sampler = Sampler::new(&settings).unwrap();
            let winners = [0.01, -0.01].map(|gap| sampler.sample_after(&[0, 0, 7], &[logit, expected + gap]).unwrap());
            assert_eq!(winners, [1, 0], "{settings:?}");
        }
    }

    #[test]
    fn a_seed_repeats_its_draws() {
        let draws = |seed| {
            let mut sampler = Sampler::new(&Sampling { seed: Some(seed), ..ALL }).unwrap();
            Vec::from_iter((0..20).map(|_| sampler.sample(&[0.0; 100]).unwrap()))
        };
        assert_eq!(draws(7), draws(7));
        assert_ne!(draws(7), draws(8));
    }

    #[test]
    fn bad_settings_and_logits_are_errors() {
        for settings in
            [Sampling { temperature: f32::NAN, ..ALL }, Sampling { top_p: 1.5, ..ALL }, Sampling { min_p: -1.0, ..ALL }]
        {
            assert!(Sampler::new(&settings).is_err());
        }
        let mut sampler = Sampler::new(&ALL).unwrap();
        assert!(sampler.sample(&[]).is_err() && sampler.sample(&[0.0, f32::NAN]).is_err());
    }
}
