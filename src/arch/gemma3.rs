//! Gemma 3: norms on both sides of each block, and most layers see only a window.

use super::{Net, config::Config};
use crate::{
    Result,
    graph::{Activation, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let Config { layers, width, heads, .. } = net.config;
    // The conversion to GGUF adds the one, and drops this setting, which differs only in the 27B model.
    net.gains_plus_one = net.unconverted;
    let usual = if layers == 62 { width / heads.queries } else { heads.size };
    let scale = net.settings.positive("attention.query_scalar", Some(usual as f64))?.sqrt().recip() as f32;

    let window = net.window()?;
    let is_local = local_layers(net)?;
    let local_angles = net.plain_angles(net.settings.positive("rope.freq_base_swa", Some(10_000.0))?)?;
    let global_angles = net.angles(1_000_000.0)?;
    let x = net.embed()?;
    let mut x = net.graph.scale(x, (width as f32).sqrt());

    for (layer, is_local) in is_local.into_iter().enumerate() {
        net.begin_layer(layer);
        let (angles, window) = if is_local { (local_angles, window) } else { (global_angles, None) };

        let h = net.norm(x, "attn_norm")?;
        let [q, k, v] = net.queries_keys_values(h)?;
        let q = net.norm_runs(q, "attn_q_norm", heads.size)?;
        let k = net.norm_runs(k, "attn_k_norm", heads.size)?;
        let h = net.attend([q, k, v], angles, Pairing::Halves, Heads { scale, window, ..heads })?;
        let h = net.norm(h, "post_attention_norm")?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Gelu)?;
        let h = net.norm(h, "post_ffw_norm")?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

/// The settings list the layers, or say that every so many is global.
fn local_layers(net: &Net<'_>) -> Result<Vec<bool>> {
    const KEY: &str = "attention.sliding_window_pattern";
    let layers = net.config.layers;
    let slides = net.settings.nonzero("attention.sliding_window")?.is_some();
    match net.settings.get::<Vec<bool>>(KEY) {
        Ok(Some(listed)) if listed.len() == layers => Ok(listed),
        _ => {
            let period = net.settings.size(KEY, Some(6), usize::MAX)?;
            Ok((1..=layers).map(|number| slides && number % period != 0).collect())
        }
    }
}
