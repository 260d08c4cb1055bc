//! Granite, dense or with experts: Llama with four scales.

use super::Net;
use crate::{
    Result,
    graph::{Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    // These files use the key to turn RoPE off.
    net.settings.only("rope.scaling.finetuned", true)?;
    let scale = |key, default| net.settings.nonzero(key).map(|it| it.map_or(default, |scale| scale as f32));
    let heads = Heads { scale: scale("attention.scale", net.config.heads.scale)?, ..net.config.heads };
    let embedding = scale("embedding_scale", 1.0)?;
    let residual = scale("residual_scale", 1.0)?;
    let logit = scale("logit_scale", 1.0)?;

    let angles = net.angles(10_000.0)?;
    let x = net.embed()?;
    let mut x = net.graph.scale(x, embedding);

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Adjacent, heads)?;
        let h = net.graph.scale(h, residual);
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        let h = net.graph.scale(h, residual);
        x = net.residual(x, h);
    }
    let logits = net.logits(x)?;
    Ok(net.graph.scale(logits, logit.recip()))
}
