//! Gemma 2 and 3: norms on both sides of each block, and layers that see only a window. Gemma 2 caps its scores
//! where Gemma 3 norms its heads.

use serde_json::{Value as Json, json};

use super::{Net, attention::WINDOW_SETTINGS, config::Config};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, AttentionForm, Heads, Pairing, Value},
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let Config { layers, width, heads, .. } = net.config;
    let is_gemma2 = net.settings.architecture == "gemma2";
    // The conversion to GGUF adds the one, and drops this setting, which differs only in the 27B models.
    net.gains_plus_one = net.unconverted;
    let usual = if layers == if is_gemma2 { 46 } else { 62 } { width / heads.queries } else { heads.size };
    let scale = net.settings.positive("attention.query_scalar", Some(usual as f64))?.sqrt().recip() as f32;
    let soft_cap = if is_gemma2 { net.settings.nonzero("attn_logit_softcapping")? } else { None };
    let form = AttentionForm { soft_cap: soft_cap.map(|cap| cap as f32), ..AttentionForm::default() };

    let window = net.window()?;
    let is_local = net.sliding_layers(if is_gemma2 { 2 } else { 6 })?;
    let global_angles = net.angles(if is_gemma2 { 10_000.0 } else { 1_000_000.0 })?;
    let local_angles = if is_gemma2 { global_angles } else { net.local_angles(10_000.0)? };
    let x = net.embed()?;
    let mut x = net.graph.scale(x, (width as f32).sqrt());

    for (layer, is_local) in is_local.into_iter().enumerate() {
        net.begin_layer(layer)?;
        let (angles, window) = if is_local { (local_angles, window) } else { (global_angles, None) };

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let qkv = if is_gemma2 { qkv } else { net.norm_heads(qkv)? };
        let h = net.attention(qkv, angles, Pairing::Halves, Heads { scale, window, ..net.config.heads }, form);
        let h = net.attention_output(h)?;
        let h = net.norm(h, "post_attention_norm")?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Gelu)?;
        let h = net.norm(h, "post_ffw_norm")?;
        x = net.residual(x, h);
    }
    let logits = net.logits(x)?;
    net.soft_cap(logits)
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming {
        model_types: &["gemma2"],
        architecture: "gemma2",
        settings: &[WINDOW_SETTINGS, COMMON_SETTINGS, SCALE, &[("attn_logit_softcapping", "attn_logit_softcapping")]],
        tensors: &[TENSORS],
        defaults: || {
            json!({
                "head_dim": 256, "rms_norm_eps": 1e-6, "max_position_embeddings": 8192, "query_pre_attn_scalar": 256,
                "sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
            })
        },
        amend: ignore_hidden_act,
    },
    Naming {
        model_types: &["gemma3", "gemma3_text"],
        architecture: "gemma3",
        settings: &[WINDOW_SETTINGS, COMMON_SETTINGS, SCALE, GEMMA3_SETTINGS],
        tensors: &[TENSORS],
        defaults: || {
            json!({
                "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
                "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            })
        },
        amend: |config| {
            merge_rope_scaling(config);
            ignore_hidden_act(config);
        },
    },
];

/// Here the old `rope_scaling` does not replace the new settings, but is laid over those of the global layers.
fn merge_rope_scaling(config: &mut Json) {
    let mut global = config["rope_parameters"]["full_attention"].as_object().cloned().unwrap_or_default();
    // The library's default type hides the old spelling of the key.
    if config["rope_parameters"].is_null() {
        global.insert("rope_type".into(), "default".into());
    }
    global.extend(config["rope_scaling"].take().as_object().cloned().unwrap_or_default());
    config["rope_parameters"]["full_attention"] = global.into();
}

/// Published configs have both keys, and only `hidden_activation` counts.
pub(super) fn ignore_hidden_act(config: &mut Json) {
    config["hidden_act"].take();
}

pub(super) const COMMON_SETTINGS: Names = &[
    ("hidden_activation", "hidden_activation"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("use_bidirectional_attention", "bidirectional"),
];

const SCALE: Names = &[("query_pre_attn_scalar", "attention.query_scalar")];

const GEMMA3_SETTINGS: Names =
    &[("sliding_window_pattern", "attention.sliding_window_pattern"), ("rope_local_base_freq", "rope.freq_base_swa")];

/// There is a norm before the feed-forward network too, so the one after attention is another.
pub(super) const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];
