//! Qwen 3, dense or with experts: each head of the queries and keys is normed.

use super::Net;
use crate::{
    Result,
    graph::{Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let heads = net.config.heads;
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let [q, k, v] = net.queries_keys_values(h)?;
        let q = net.norm_runs(q, "attn_q_norm", heads.size)?;
        let k = net.norm_runs(k, "attn_k_norm", heads.size)?;
        let h = net.attend([q, k, v], angles, Pairing::Halves, heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}
