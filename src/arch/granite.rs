//! Granite, dense or with experts: Llama with four scales.

use serde_json::json;

use super::{Net, mixture::EXPERT_SETTINGS};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    // These files use the key to turn RoPE off.
    net.settings.only("rope.scaling.finetuned", true)?;
    let scale = |key, default| net.settings.nonzero(key).map(|it| it.map_or(default, |scale| scale as f32));
    let attention = scale("attention.scale", net.config.heads.scale)?;
    let embedding = scale("embedding_scale", 1.0)?;
    let residual = scale("residual_scale", 1.0)?;
    let logit = scale("logit_scale", 1.0)?;

    let angles = net.angles(10_000.0)?;
    let x = net.embed()?;
    let mut x = net.graph.scale(x, embedding);

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Adjacent, Heads { scale: attention, ..net.config.heads })?;
        let h = net.graph.scale(h, residual);
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        let h = net.graph.scale(h, residual);
        x = net.residual(x, h);
    }
    let logits = net.logits(x)?;
    Ok(net.graph.scale(logits, logit.recip()))
}

pub(super) const FOLDERS: &[Naming] = &[
    FOLDER,
    Naming {
        model_types: &["granitemoe"],
        architecture: "granitemoe",
        settings: &[SETTINGS, EXPERT_SETTINGS],
        tensors: &[EXPERT_TENSORS],
        ..FOLDER
    },
];

const FOLDER: Naming = Naming {
    model_types: &["granite"],
    architecture: "granite",
    settings: &[SETTINGS],
    defaults: || json!({"attention_multiplier": 1.0, "rms_norm_eps": 1e-6}),
    ..Naming::USUAL
};

const SETTINGS: Names = &[
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

const EXPERT_TENSORS: Names = &[
    ("mlp.router.layer", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.input_linear", "ffn_gate_up_exps"),
    ("mlp.output_linear", "ffn_down_exps"),
];
