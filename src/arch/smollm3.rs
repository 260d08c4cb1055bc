//! SmolLM3: Llama, with no RoPE in every fourth layer.

use serde_json::json;

use super::{Net, attention::WINDOW_SETTINGS};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let layers = net.config.layers;
    let period = net.settings.size("rope.period", Some(4), usize::MAX)?;
    let listed = net.settings.for_each_layer("rope.layers", layers)?;
    let rotates = listed.unwrap_or_else(|| (1..=layers).map(|number| number % period != 0).collect());
    let is_local = match net.settings.is_list("layer_types") {
        true => net.sliding_layers(1)?,
        false => {
            let slides = net.settings.get("use_sliding_window")?.unwrap_or(false);
            rotates.iter().map(|rotates: &bool| slides && !rotates).collect()
        }
    };
    let window = net.window()?;
    let angles = net.angles(2_000_000.0)?;
    let no_angles = net.no_angles();
    let mut x = net.embed()?;

    for layer in 0..layers {
        net.begin_layer(layer)?;
        let heads = Heads { window: window.filter(|_| is_local[layer]), ..net.config.heads };

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attend(qkv, if rotates[layer] { angles } else { no_angles }, Pairing::Adjacent, heads)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["smollm3"],
    architecture: "smollm3",
    settings: &[WINDOW_SETTINGS, SETTINGS],
    defaults: || json!({"rms_norm_eps": 1e-6, "max_position_embeddings": 32_768, "num_key_value_heads": 4}),
    ..Naming::USUAL
}];

const SETTINGS: Names = &[
    // In spite of its name, it lists the layers that have RoPE.
    ("no_rope_layers", "rope.layers"),
    ("no_rope_layer_interval", "rope.period"),
    ("use_sliding_window", "use_sliding_window"),
];
