//! GLM-4.5 and its successors: experts that are chosen by a sigmoid, beside some that every token uses.

use serde_json::json;

use super::{
    Net,
    mixture::{EXPERT_SETTINGS, GROUPED_SETTINGS, GROUPED_TENSORS, NORMALISE_SETTING, Scoring},
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for number in 0..net.config.layers {
        net.begin_layer(number)?;
        x = layer(net, x, angles)?;
    }
    net.logits(x)
}

pub(super) fn layer(net: &mut Net<'_>, x: Value, angles: Value) -> Result<Value> {
    let h = net.norm(x, "attn_norm")?;
    let qkv = net.queries_keys_values(h)?;
    let qkv = if net.has("attn_q_norm") { net.norm_heads(qkv)? } else { qkv };
    let h = net.attend(qkv, angles, Pairing::Halves, net.config.heads)?;
    let x = net.residual(x, h);

    let h = net.norm(x, "post_attention_norm")?;
    let h = match net.has_experts()? {
        true => net.routed_and_shared_experts(h, Scoring::Sigmoid)?,
        false => net.feed_forward(h, Activation::Silu)?,
    };
    Ok(net.residual(x, h))
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["glm4_moe"],
    architecture: "glm4moe",
    settings: &[EXPERT_SETTINGS, GROUPED_SETTINGS, NORMALISE_SETTING],
    tensors: &[GROUPED_TENSORS, TENSORS],
    defaults: || {
        json!({
            "partial_rotary_factor": 0.5, "n_shared_experts": 1, "norm_topk_prob": true, "num_mtp_layers": 1,
            "rms_norm_eps": 1e-5,
        })
    },
    ..Naming::USUAL
}];

const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];
