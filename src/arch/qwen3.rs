//! Qwen 3, dense or with experts: each head of the queries and keys is normed.

use serde_json::json;

use super::{
    Net,
    attention::{QWEN_WINDOW_SETTINGS, WINDOW_SETTINGS},
    mixture::{EXPERT_SETTINGS, NORMALISE_SETTING},
};
use crate::{
    Result,
    format::Naming,
    graph::{Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for (layer, window) in net.qwen_windows()?.into_iter().enumerate() {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let qkv = net.norm_heads(qkv)?;
        let h = net.attend(qkv, angles, Pairing::Halves, Heads { window, ..net.config.heads })?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.experts_or_feed_forward(h, true)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming {
        model_types: &["qwen3"],
        architecture: "qwen3",
        settings: &[WINDOW_SETTINGS, QWEN_WINDOW_SETTINGS],
        defaults: || json!({"head_dim": 128, "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}),
        ..Naming::USUAL
    },
    Naming {
        model_types: &["qwen3_moe"],
        architecture: "qwen3moe",
        // A window, if it is used, is that of all layers.
        settings: &[
            EXPERT_SETTINGS,
            NORMALISE_SETTING,
            &[("sliding_window", "attention.sliding_window"), ("use_sliding_window", "use_sliding_window")],
        ],
        defaults: || json!({"rms_norm_eps": 1e-6, "sliding_window": 4096, "norm_topk_prob": false}),
        ..Naming::USUAL
    },
];
