//! The flags that replace a model's RoPE settings.

use clap::ValueEnum;
use vkinfer::{RopeOptions, RopeScaling};

#[derive(Clone, Copy, ValueEnum)]
enum ScalingName {
    None,
    Linear,
    Yarn,
}

#[derive(clap::Args, Clone)]
pub struct RopeArgs {
    /// How positions are stretched [default: as the model does, or else linear]
    #[arg(long, value_name = "HOW", help_heading = "RoPE")]
    rope_scaling: Option<ScalingName>,
    /// Stretch the context this many times
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, help_heading = "RoPE")]
    rope_scale: Option<f64>,
    /// The same as --rope-scale 1/N
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, conflicts_with = "rope_scale", help_heading = "RoPE")]
    rope_freq_scale: Option<f64>,
    /// The base of the frequencies
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, help_heading = "RoPE")]
    rope_freq_base: Option<f64>,
    /// The context before it was stretched
    #[arg(long, value_name = "N", help_heading = "RoPE")]
    yarn_orig_ctx: Option<usize>,
    /// YaRN keeps the pairs that turn more often than this in that context
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, help_heading = "RoPE")]
    yarn_beta_fast: Option<f64>,
    /// YaRN fully stretches the pairs that turn less often than this
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, help_heading = "RoPE")]
    yarn_beta_slow: Option<f64>,
    /// Multiply queries and keys by this as well
    #[arg(long, value_name = "N", value_parser = number, allow_negative_numbers = true, help_heading = "RoPE")]
    yarn_attn_factor: Option<f64>,
}

fn number(text: &str) -> Result<f64, &'static str> {
    let is_valid = |number: &f64| number.is_finite() && (*number >= 0.0 || *number == -1.0);
    text.parse().ok().filter(is_valid).ok_or("give a number above zero, or 0 for the model's own")
}

impl RopeArgs {
    pub fn options(&self) -> RopeOptions {
        // llama.cpp writes 0 or -1 for the model's own value.
        let given = |number: Option<f64>| number.filter(|&number| number > 0.0);
        let mut options = RopeOptions::default();
        options.scaling = self.rope_scaling.map(|name| match name {
            ScalingName::None => RopeScaling::None,
            ScalingName::Linear => RopeScaling::Linear,
            ScalingName::Yarn => RopeScaling::Yarn,
        });
        options.factor = given(self.rope_scale).or(given(self.rope_freq_scale).map(f64::recip));
        options.base = given(self.rope_freq_base);
        options.original_context = self.yarn_orig_ctx.filter(|&positions| positions > 0);
        options.beta_fast = given(self.yarn_beta_fast);
        options.beta_slow = given(self.yarn_beta_slow);
        options.attention_factor = given(self.yarn_attn_factor);
        options
    }
}
