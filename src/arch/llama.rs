//! Llama, and the many models that share its layout.

use super::Net;
use crate::{Result, graph::Pairing};

pub(super) fn build(net: &mut Net<'_>) -> Result<()> {
    let config = net.config;
    let heads = config.heads;
    let mut x = net.embed()?;

    for layer in 0..config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let q = net.linear(h, "attn_q", heads.queries * heads.size)?;
        let k = net.linear(h, "attn_k", heads.keys * heads.size)?;
        let v = net.linear(h, "attn_v", heads.keys * heads.size)?;
        let q = net.rope(q, Pairing::Adjacent)?;
        let k = net.rope(k, Pairing::Adjacent)?;
        let h = net.graph.attention(q, k, v, heads);
        let h = net.linear(h, "attn_output", config.width)?;
        x = net.graph.add(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let gate = net.linear(h, "ffn_gate", config.hidden)?;
        let up = net.linear(h, "ffn_up", config.hidden)?;
        let h = net.graph.gated(gate, up);
        let h = net.linear(h, "ffn_down", config.width)?;
        x = net.graph.add(x, h);
    }

    net.begin_head();
    let h = net.norm(x, "output_norm")?;
    net.logits(h)?;
    Ok(())
}
