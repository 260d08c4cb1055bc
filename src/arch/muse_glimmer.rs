//! Muse Glimmer: Gemma's norms around gated attention. Only the layers that see a window have RoPE.

use serde_json::json;

use super::{Net, attention::WINDOW_SETTINGS, gemma3};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, AttentionForm, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let post_epsilon = net.settings.positive("attention.post_norm_epsilon", Some(1e-8))? as f32;
    let window = net.window()?;
    let is_local = net.sliding_layers(4)?;
    let bases = net.settings.for_each_layer::<f64>("rope.layer_bases", net.config.layers)?;
    let angles = net.angles(10_000.0)?;
    let no_angles = net.no_angles();
    let x = net.embed()?;
    let mut x = net.plain_norm(x, net.config.width, 1.0)?;

    net.gains_plus_one = net.unconverted;
    for (layer, is_local) in is_local.into_iter().enumerate() {
        net.begin_layer(layer)?;
        let heads = Heads { window: window.filter(|_| is_local), ..net.config.heads };
        let rotates = bases.as_ref().map_or(is_local, |bases| bases[layer] != 0.0);

        let h = net.norm(x, "attn_norm")?;
        let qkv = normed_heads(net, h)?;
        let [gate] = net.linear(h, [("attn_gate", heads.queries * heads.size)])?;
        let angles = if rotates { angles } else { no_angles };
        let h = net.attention(qkv, angles, Pairing::Adjacent, heads, AttentionForm::default());
        let h = net.gated_attention_output(h, gate)?;
        let h = net.norm_with(h, "post_attention_norm", post_epsilon)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        let h = net.norm_with(h, "post_ffw_norm", post_epsilon)?;
        x = net.residual(x, h);
    }
    net.gains_plus_one = false;
    let logits = net.logits(x)?;
    let logits = net.graph.scale(logits, net.settings.nonzero("logit_scale")?.unwrap_or(1.0) as f32);
    net.soft_cap(logits)
}

/// The norms have no gains, and queries a factor. The conversion to GGUF writes both as gains.
fn normed_heads(net: &mut Net<'_>, h: Value) -> Result<[Value; 3]> {
    let [q, k, v] = net.queries_keys_values(h)?;
    if !net.unconverted {
        return net.norm_heads([q, k, v]);
    }
    let size = net.config.heads.size;
    let factor = net.settings.positive("attention.query_factor", None)? as f32;
    Ok([net.plain_norm(q, size, factor)?, net.plain_norm(k, size, 1.0)?, v])
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["muse_glimmer", "muse_glimmer_text"],
    architecture: "muse-glimmer",
    settings: &[WINDOW_SETTINGS, gemma3::COMMON_SETTINGS, SETTINGS],
    tensors: &[gemma3::TENSORS, &[("self_attn.gate_proj", "attn_gate")]],
    defaults: || {
        json!({
            "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072, "sliding_window": 2048,
            "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "output_multiplier": 0.196_116_135_138_184_04,
        })
    },
    // Both lists count their period from the last layer, and neither follows the other.
    amend: |config| {
        let layers = config["num_hidden_layers"].as_u64().unwrap_or(0).min(4096);
        let is_global = || (0..layers).rev().map(|from_last| from_last % 4 == 0);
        if config["layer_types"].is_null() {
            config["layer_types"] =
                is_global().map(|it| if it { "full_attention" } else { "sliding_attention" }).collect();
        }
        if config["layer_rope_theta"].is_null() {
            config["layer_rope_theta"] = is_global().map(|it| u8::from(!it)).collect();
        }
        gemma3::ignore_hidden_act(config);
    },
}];

const SETTINGS: Names = &[
    ("qk_scale_factor", "attention.query_factor"),
    ("output_multiplier", "logit_scale"),
    ("post_norm_eps", "attention.post_norm_epsilon"),
    ("layer_rope_theta", "rope.layer_bases"),
];
