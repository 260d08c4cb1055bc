//! Llama, and the many models that share its layout: Mistral, Mixtral, SmolLM.

use super::Net;
use crate::{
    Result,
    graph::{Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let heads = Heads { window: net.window()?, ..net.config.heads };
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Adjacent, heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}
