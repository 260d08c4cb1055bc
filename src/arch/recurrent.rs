//! What the gated delta rule and Mamba 2 share: the sizes of their heads, and each head's parameters.

use super::{Net, config::MAX_SIZE};
use crate::{
    Result,
    graph::{MAX_TAPS, RecurrentHeads, Weight},
};

/// More would be far beyond any model's.
const MOST_HEADS: usize = 4096;

/// Which of the two a layer is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Its convolution's channels are in the order `q`, `k`, `v`, and a gain follows the scan.
    Delta,
    /// They are in the order `v`, `k`, `q`, and have biases.
    Mamba,
}

impl Net<'_> {
    pub fn recurrent_heads(&self, interleaved: bool) -> Result<RecurrentHeads> {
        let heads = self.settings.size("ssm.time_step_rank", None, MOST_HEADS)?;
        let key_heads = self.settings.size("ssm.group_count", None, heads)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(self.settings.invalid("ssm.group_count", format!("does not divide {heads} heads")));
        }
        // A GGUF gives the width of all heads, and a folder that of one.
        let value_size = match self.unconverted {
            true => self.settings.size("ssm.head_size", None, MAX_SIZE)?,
            false => self.settings.size("ssm.inner_size", None, MAX_SIZE)? / heads,
        };
        let key_size = self.settings.size("ssm.state_size", None, MAX_SIZE)?;
        let taps = self.settings.size("ssm.conv_kernel", None, MAX_TAPS)?;
        Ok(RecurrentHeads { heads, key_heads, key_size, value_size, taps, interleaved })
    }

    /// See [`Recurrence::parameters`](crate::graph::Recurrence::parameters).
    pub fn recurrent_parameters(&mut self, shape: RecurrentHeads, kind: Kind) -> Result<Weight> {
        let RecurrentHeads { heads, key_heads, key_size, value_size, taps, .. } = shape;
        let keys = key_heads * key_size;
        let channels = 2 * keys + heads * value_size;
        let last = match kind {
            Kind::Delta => ("ssm_norm.weight", value_size),
            Kind::Mamba => ("ssm_d", heads),
        };
        let biases = Some(("ssm_conv1d.bias", channels)).filter(|(name, _)| self.tensors.has(&self.named(name)));
        let sources = [("ssm_conv1d.weight", taps * channels), ("ssm_dt.bias", heads), ("ssm_a", heads), last];
        let sources = Vec::from_iter(sources.into_iter().chain(biases).map(|(name, count)| (self.named(name), count)));
        let has_logarithms = self.unconverted;

        let arrange = move |sources: &[Vec<f32>]| {
            let [weights, step_biases, rates, last] = [0, 1, 2, 3].map(|index| &sources[index]);
            let stored_at = |channel: usize| match kind {
                Kind::Delta => channel,
                Kind::Mamba if channel < keys => channels - keys + channel,
                Kind::Mamba if channel < 2 * keys => channels - 3 * keys + channel,
                Kind::Mamba => channel - 2 * keys,
            };
            let mut all = Vec::new();
            for head in 0..heads {
                let own = Vec::from_iter(shape.channels_of(head).into_iter().flatten().map(stored_at));
                all.extend((0..taps).flat_map(|tap| own.iter().map(move |channel| weights[channel * taps + tap])));
                all.extend(own.iter().map(|&channel| sources.get(4).map_or(0.0, |biases| biases[channel])));
                all.extend((0..value_size).map(|column| if kind == Kind::Delta { last[column] } else { 1.0 }));
                let rate = if has_logarithms { -rates[head].exp() } else { rates[head] };
                all.extend([step_biases[head], rate, if kind == Kind::Mamba { last[head] } else { 0.0 }, 0.0]);
            }
            all
        };
        self.tensors.computed(&sources[0].0, [1, heads * shape.parameters_a_head()], &sources, arrange)
    }
}
