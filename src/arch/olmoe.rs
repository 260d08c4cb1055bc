//! OLMoE and MiniMax-M2: queries and keys are normed across all heads. OLMoE's experts keep their raw shares, and
//! MiniMax's are chosen by a sigmoid.

use serde_json::json;

use super::{
    Net,
    mixture::{EXPERT_SETTINGS, NORMALISE_SETTING, Scoring},
};
use crate::{
    Result,
    format::Naming,
    graph::{Activation, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let is_minimax = net.settings.architecture == "minimax-m2";
    let scoring = if is_minimax { Scoring::Sigmoid } else { Scoring::Softmax };
    net.leave_out_prediction_blocks()?;
    let angles = net.angles(if is_minimax { 5_000_000.0 } else { 10_000.0 })?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let [q, k, v] = net.queries_keys_values(h)?;
        let q = net.norm(q, "attn_q_norm")?;
        let k = net.norm(k, "attn_k_norm")?;
        let h = net.attend([q, k, v], angles, Pairing::Halves, net.config.heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let logits = net.router_logits(h)?;
        let routes = net.routes(logits, scoring, is_minimax)?;
        let h = net.gated_experts(h, routes, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming {
        model_types: &["olmoe"],
        architecture: "olmoe",
        settings: &[EXPERT_SETTINGS, NORMALISE_SETTING, &[("clip_qkv", "attention.clamp_kqv")]],
        defaults: || json!({"rms_norm_eps": 1e-5}),
        ..Naming::USUAL
    },
    Naming {
        model_types: &["minimax_m2"],
        architecture: "minimax-m2",
        settings: &[EXPERT_SETTINGS],
        tensors: &[&[("mlp.e_score_correction_bias", "exp_probs_b.bias")]],
        defaults: || json!({"head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 196_608}),
        // The published config gives the rotated dimensions by their number.
        amend: |config| {
            if let (Some(rotated), true) = (config["rotary_dim"].as_f64(), config["partial_rotary_factor"].is_null()) {
                config["partial_rotary_factor"] = (rotated / config["head_dim"].as_f64().unwrap_or(128.0)).into();
            }
        },
    },
];
