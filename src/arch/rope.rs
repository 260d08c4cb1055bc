//! The angles of rotary position embeddings, with their scalings for long contexts.

use std::f64::consts::TAU;

use super::{Net, RopeScaling, config::MAX_SIZE};
use crate::{Result, graph::Value};

/// In a GGUF, divisors for the frequencies: Llama 3's, and LongRoPE's for short and long contexts.
const DIVISORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

impl Net<'_> {
    /// The angles that the settings describe. `base` is the architecture's default.
    pub fn angles(&mut self, base: f64) -> Result<Value> {
        let base = self.rope.base.map_or_else(|| self.settings.positive("rope.freq_base", Some(base)), Ok)?;
        let kind = self.settings.get("rope.scaling.type")?.unwrap_or("linear");
        let mut frequencies = self.frequencies(base, kind == "proportional")?;
        let mut magnitude = self.settings.nonzero("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let mut divisors = DIVISORS[0];
        // Older writers use another key, and name no type.
        let factor = self.settings.nonzero("rope.scaling.factor")?.or(self.settings.nonzero("rope.scale_linear")?);
        let listed = kind == "longrope" && self.unconverted;
        // Divisors belong to the model, and only a linear or YaRN scaling can be replaced.
        let own = match kind {
            _ if listed || self.tensors.has(DIVISORS[2]) => {
                magnitude *= self.long_rope(&mut frequencies, factor)?;
                DIVISORS[1..].iter().for_each(|name| self.tensors.pass_over(name));
                divisors = DIVISORS[1 + usize::from(self.long)];
                None
            }
            // Dynamic scaling sets in only beyond the context that the model was trained for.
            "none" | "default" | "dynamic" => None,
            "llama3" => self.llama3(&mut frequencies, factor.unwrap_or(1.0)).map(|()| None)?,
            "linear" if self.unconverted && factor.is_none() => {
                return Err(self.settings.invalid("rope.scaling.factor", "is missing"));
            }
            "linear" | "proportional" => Some(RopeScaling::Linear),
            "yarn" => Some(RopeScaling::Yarn),
            other => return Err(self.settings.unsupported("rope.scaling.type", other)),
        };
        let scaling = self.rope.scaling.or(own).unwrap_or(RopeScaling::Linear);
        let implied = self.config.context as f64 / self.original_context()? as f64;
        let factor = factor.or((kind == "yarn" && self.unconverted).then_some(implied));
        let factor = self.rope.factor.or(own.and(factor)).unwrap_or(1.0);
        match scaling {
            RopeScaling::None => {}
            RopeScaling::Linear => frequencies.iter_mut().for_each(|it| *it /= factor),
            RopeScaling::Yarn => magnitude *= self.yarn(&mut frequencies, base, factor)?,
        }
        if self.rope.factor.is_some() && scaling != RopeScaling::None {
            self.stretched_context = (self.yarn_context()? as f64 * factor).min(MAX_SIZE as f64) as usize;
        }
        // A stated magnitude goes with the scaling that it was stated for.
        let is_replaced = own.is_some() && (own != Some(scaling) || self.rope.factor.is_some());
        let stated = self.settings.get("rope.scaling.magnitude")?.filter(|_| !is_replaced);
        let magnitude = stated.unwrap_or(magnitude) * self.rope.attention_factor.unwrap_or(1.0);
        let stored = self.tensors.has(divisors) || (divisors != DIVISORS[0] && !listed);
        let divisors = stored.then(|| self.tensors.matrix(divisors, 1, frequencies.len())).transpose()?;
        Ok(self.graph.angles(&singles(frequencies), divisors, magnitude as f32))
    }

    /// Those of the layers with a window, which are never scaled. `base` is the architecture's default.
    pub fn local_angles(&mut self, base: f64) -> Result<Value> {
        self.settings.only("rope.scaling.type_swa", "default")?;
        let base = self.settings.positive("rope.freq_base_swa", Some(base))?;
        let size = self.config.heads.size;
        let rotated = self.settings.size("rope.dimension_count_swa", Some(size), size)?;
        Ok(self.graph.angles(&singles(powers(base, rotated)), None, 1.0))
    }

    /// For layers without RoPE. A turn by nothing costs nothing, and keeps them on the fused kernels.
    pub fn no_angles(&mut self) -> Value {
        self.graph.angles(&[0.0; 4], None, 1.0)
    }

    /// Radians a position, for each rotated pair of a head. If they are `proportional`, the pairs are those of the
    /// whole head, and only the first turn.
    fn frequencies(&self, base: f64, proportional: bool) -> Result<Vec<f64>> {
        let size = self.config.heads.size;
        let share = self.settings.positive("rope.dimension_share", Some(1.0))?;
        let rotated = self.settings.size("rope.dimension_count", Some((size as f64 * share) as usize), size)?;
        let mut frequencies = powers(base, if proportional { size } else { rotated });
        frequencies[rotated / 2..].fill(0.0);
        Ok(frequencies)
    }

    pub fn original_context(&self) -> Result<usize> {
        self.settings.size("rope.scaling.original_context_length", Some(self.config.context), MAX_SIZE)
    }

    fn yarn_context(&self) -> Result<usize> {
        self.rope.original_context.map_or_else(|| self.original_context(), Ok)
    }

    /// Pairs that turned many times in the original context are kept, and slow ones are stretched.
    fn llama3(&self, frequencies: &mut [f64], factor: f64) -> Result<()> {
        let context = self.original_context()? as f64;
        let low = self.settings.positive("rope.scaling.low_freq_factor", None)?;
        let high = self.settings.positive("rope.scaling.high_freq_factor", None)?;
        for frequency in frequencies {
            let kept = ((context * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }

    /// The same idea, with a ramp over the pairs' numbers. Returns the magnitude.
    fn yarn(&mut self, frequencies: &mut [f64], base: f64, factor: f64) -> Result<f64> {
        let context = self.yarn_context()? as f64;
        let pairs = frequencies.len() as f64;
        let pair_turning = |chosen: Option<f64>, key, default| {
            let turns = chosen.map_or_else(|| self.settings.positive(key, Some(default)), Ok);
            turns.map(|turns| pairs * (context / (turns * TAU)).ln() / base.ln())
        };
        let mut low = pair_turning(self.rope.beta_fast, "rope.scaling.yarn_beta_fast", 32.0)?;
        let mut high = pair_turning(self.rope.beta_slow, "rope.scaling.yarn_beta_slow", 1.0)?;
        if self.settings.get("rope.scaling.yarn_truncate")?.unwrap_or(self.truncates_yarn) {
            (low, high) = (low.floor(), high.ceil());
        }
        let low = low.max(0.0);
        let high = high.min(2.0 * pairs - 1.0);
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let stretched = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            *frequency *= 1.0 - stretched + stretched / factor;
        }
        self.yarn_magnitude(factor)
    }

    /// DeepSeek's settings move some of it into `yarn_gain`.
    fn yarn_magnitude(&mut self, factor: f64) -> Result<f64> {
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let Some(stated) = self.settings.nonzero("rope.scaling.yarn_log_multiplier")? else { return Ok(gain(1.0)) };
        // DeepSeek's GGUFs have the tenth in that number, and leave out the other, which is equal in all its models.
        let is_deepseek_gguf = !self.unconverted && self.settings.architecture == "deepseek2";
        let of_all = if is_deepseek_gguf { 10.0 * stated } else { stated };
        self.yarn_gain = gain(of_all);
        Ok(match self.settings.nonzero("rope.scaling.yarn_mscale")? {
            Some(of_rotated) => gain(of_rotated) / gain(of_all),
            None if self.unconverted => gain(1.0),
            None if is_deepseek_gguf => 1.0,
            None => gain(1.0) / gain(of_all),
        })
    }

    /// A learnt divisor for each pair. Returns the magnitude, which a GGUF states instead.
    fn long_rope(&mut self, frequencies: &mut [f64], factor: Option<f64>) -> Result<f64> {
        let original = *self.short_context.insert(self.original_context()?) as f64;
        if !self.unconverted {
            return Ok(1.0);
        }
        let key = if self.long { "rope.scaling.long_factors" } else { "rope.scaling.short_factors" };
        let divisors = self.settings.list::<f64>(key)?.filter(|it| it.len() == frequencies.len());
        let divisors = divisors.ok_or_else(|| self.settings.invalid(key, "needs a number for each rotated pair"))?;
        frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        let factor = factor.unwrap_or(self.config.context as f64 / original).max(1.0);
        Ok((1.0 + factor.ln() / original.ln()).sqrt())
    }
}

fn singles(numbers: Vec<f64>) -> Vec<f32> {
    numbers.into_iter().map(|number| number as f32).collect()
}

fn powers(base: f64, rotated: usize) -> Vec<f64> {
    (0..rotated / 2).map(|pair| base.powf(-2.0 * pair as f64 / rotated as f64)).collect()
}
