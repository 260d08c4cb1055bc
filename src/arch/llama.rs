//! Llama, and the many models that share its layout: Mistral, Ministral 3, Mixtral, SmolLM.

use serde_json::json;

use super::{Net, mixture::EXPERT_SETTINGS};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{AttentionForm, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let window = net.window()?;
    let temperature = if net.settings.architecture == "mistral3" { net.temperature()? } else { None };
    let form = AttentionForm { temperature, ..AttentionForm::default() };
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attention(qkv, angles, Pairing::Adjacent, Heads { window, ..net.config.heads }, form);
        let h = net.attention_output(h)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming {
        model_types: &["llama"],
        architecture: "llama",
        defaults: || json!({"rms_norm_eps": 1e-6}),
        ..Naming::USUAL
    },
    Naming {
        model_types: &["mistral"],
        architecture: "llama",
        settings: &[WINDOW],
        defaults: || json!({"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_position_embeddings": 131_072}),
        ..Naming::USUAL
    },
    Naming {
        model_types: &["mixtral"],
        architecture: "llama",
        settings: &[WINDOW, EXPERT_SETTINGS],
        defaults: || json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}),
        ..Naming::USUAL
    },
    Naming {
        model_types: &["mistral3", "ministral3"],
        architecture: "mistral3",
        settings: &[WINDOW],
        defaults: || json!({"rms_norm_eps": 1e-5}),
        // Mistral Small 3 has the same outer type, and none of Ministral's defaults.
        amend: |config| {
            if config["model_type"] == "ministral3" && config["rope_parameters"].is_null() {
                config["rope_parameters"] = json!({
                    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
                    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
                });
            }
        },
        ..Naming::USUAL
    },
];

const WINDOW: Names = &[("sliding_window", "attention.sliding_window")];
