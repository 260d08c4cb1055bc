//! GLM-4.5 and its successors: experts that are chosen by a sigmoid, beside some that every token uses.

use super::Net;
use crate::{
    Result,
    graph::{Activation, Pairing, Value},
};

/// As `expert_gating_func` numbers it.
const SIGMOID: usize = 2;

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    net.settings.only("expert_gating_func", SIGMOID)?;
    let dense_layers: usize = net.settings.get("leading_dense_block_count")?.unwrap_or(0);
    let shared_experts: usize = net.settings.get("expert_shared_count")?.unwrap_or(0);
    let routed_scale = net.settings.nonzero("expert_weights_scale")?.unwrap_or(1.0) as f32;
    let heads = net.config.heads;
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer);

        let h = net.norm(x, "attn_norm")?;
        let [mut q, mut k, v] = net.queries_keys_values(h)?;
        if net.has("attn_q_norm") {
            q = net.norm_runs(q, "attn_q_norm", heads.size)?;
            k = net.norm_runs(k, "attn_k_norm", heads.size)?;
        }
        let h = net.attend([q, k, v], angles, Pairing::Halves, heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "post_attention_norm")?;
        if layer < dense_layers {
            let h = net.feed_forward(h, Activation::Silu)?;
            x = net.residual(x, h);
            continue;
        }
        let routes = net.sigmoid_routes(h)?;
        let shared = (shared_experts > 0).then(|| net.shared_experts(h, shared_experts)).transpose()?;
        let routed = net.experts(h, routes)?;
        let routed = net.graph.scale(routed, routed_scale);
        let h = shared.map_or(routed, |shared| net.graph.add(shared, routed));
        x = net.residual(x, h);
    }
    net.logits(x)
}
