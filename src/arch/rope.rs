//! The frequencies of rotary position embeddings, with their scalings for long contexts.

use std::f64::consts::TAU;

use super::config::Settings;
use crate::Result;

/// Radians a position, for each rotated pair of a head.
pub(super) fn frequencies(settings: Settings<'_>, head_size: usize) -> Result<Vec<f32>> {
    let share = settings.positive("rope.dimension_share", Some(1.0))?;
    let rotated = settings.size("rope.dimension_count", Some((head_size as f64 * share) as usize), head_size)?;
    let base = settings.positive("rope.freq_base", Some(10_000.0))?;
    settings.only("rope.scaling.attn_factor", 1.0)?;
    let scale = scaling(settings)?;
    Ok((0..rotated / 2).map(|pair| scale(base.powf(-2.0 * pair as f64 / rotated as f64)) as f32).collect())
}

fn scaling(settings: Settings<'_>) -> Result<Box<dyn Fn(f64) -> f64>> {
    // Writers put 0 for "no scaling"; older ones use another key, and name no type.
    let factor = settings.get("rope.scaling.factor")?.or(settings.get("rope.scale_linear")?);
    let factor: f64 = factor.filter(|&factor| factor > 0.0).unwrap_or(1.0);
    Ok(match settings.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" | "default" => Box::new(|frequency| frequency),
        "linear" => Box::new(move |frequency| frequency / factor),
        // Pairs that turned many times in the original context are kept, and slow ones are
        // stretched. A GGUF stores the outcome as a tensor of divisors instead.
        "llama3" => {
            let context = settings.positive("rope.scaling.original_context_length", None)?;
            let low = settings.positive("rope.scaling.low_freq_factor", None)?;
            let high = settings.positive("rope.scaling.high_freq_factor", None)?;
            Box::new(move |frequency| {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            })
        }
        other => return Err(settings.unsupported("rope.scaling.type", other)),
    })
}
