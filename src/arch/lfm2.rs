//! LFM2: in most layers, a short gated convolution takes the place of attention.

use super::Net;
use crate::{
    Result,
    graph::{Activation, MAX_TAPS, Pairing, Value},
    network::SplitAxis,
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    // A `config.json` gives this width before a rounding that depends on three more settings.
    if let Some(&[_, hidden]) = net.tensors.shape("blk.0.ffn_gate.weight").filter(|_| net.unconverted) {
        net.config.hidden = hidden;
    }
    let angles = net.angles(1_000_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let h = if net.has("shortconv.conv") { convolution(net, h)? } else { attention(net, h, angles)? };
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits_through(x, "token_embd_norm")
}

fn convolution(net: &mut Net<'_>, h: Value) -> Result<Value> {
    let width = net.config.width;
    let length = net.settings.size("shortconv.l_cache", Some(3), MAX_TAPS)?;
    let taps = net.tensors.taps(&format!("{}shortconv.conv.weight", net.prefix), length, width)?;

    let [b, c, x] = net.fused_linear(h, "shortconv.in_proj", [width; 3])?;
    let y = net.graph.multiply(b, x);
    let y = net.graph.convolve(y, taps);
    let y = net.graph.multiply(c, y);
    net.project_back(y, "shortconv.out_proj", SplitAxis::Columns)
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let heads = net.config.heads;
    let [q, k, v] = net.queries_keys_values(h)?;
    let q = net.norm_runs(q, "attn_q_norm", heads.size)?;
    let k = net.norm_runs(k, "attn_k_norm", heads.size)?;
    net.attend([q, k, v], angles, Pairing::Halves, heads)
}
