//! Phi-3 and Phi-4: Llama with its matrices fused.

use serde_json::json;

use super::Net;
use crate::{
    Result,
    format::Naming,
    graph::{Activation, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let window = net.window()?;
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Halves, Heads { window, ..net.config.heads })?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let gate_and_up = net.fused_linear(h, "ffn_up", [net.config.hidden; 2])?;
        let h = net.gate_and_down(gate_and_up, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["phi3"],
    architecture: "phi3",
    settings: &[&[("sliding_window", "attention.sliding_window")]],
    tensors: &[&[("mlp.gate_up_proj", "ffn_up")]],
    defaults: || json!({"rms_norm_eps": 1e-5}),
    // Its first configs had two other names for LongRoPE.
    amend: |config| {
        for key in ["rope_scaling", "rope_parameters"] {
            let kind = config[key].get("rope_type").or(config[key].get("type"));
            if kind.is_some_and(|kind| kind == "su" || kind == "yarn") {
                config[key]["rope_type"] = "longrope".into();
            }
        }
    },
}];
