//! OLMoE: queries and keys are normed across all heads, and the experts keep their raw shares.

use super::Net;
use crate::{
    Result,
    graph::{Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let [q, k, v] = net.queries_keys_values(h)?;
        let q = net.norm(q, "attn_q_norm")?;
        let k = net.norm(k, "attn_k_norm")?;
        let h = net.attend([q, k, v], angles, Pairing::Halves, net.config.heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, false)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}
