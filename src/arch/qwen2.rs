//! Qwen 2 and 2.5: Llama with biases on queries, keys and values.

use serde_json::json;

use super::{
    Net,
    attention::{QWEN_WINDOW_SETTINGS, WINDOW_SETTINGS},
};
use crate::{
    Result,
    format::Naming,
    graph::{Activation, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for (layer, window) in net.qwen_windows()?.into_iter().enumerate() {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, angles, Pairing::Halves, Heads { window, ..net.config.heads })?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["qwen2"],
    architecture: "qwen2",
    settings: &[WINDOW_SETTINGS, QWEN_WINDOW_SETTINGS],
    defaults: || json!({"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}),
    ..Naming::USUAL
}];
