//! DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: all heads' keys and values come from one latent vector, and
//! only that is cached.

use serde_json::json;

use super::{
    Net,
    config::MAX_SIZE,
    mixture::{EXPERT_SETTINGS, GROUPED_SETTINGS, GROUPED_TENSORS, NORMALISE_SETTING, Scoring},
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, AttentionForm, Heads, Pairing, Value, Weight},
};

/// The norms inside attention do not follow the model's setting.
const INNER_EPSILON: f32 = 1e-6;

/// The sizes of a head.
#[derive(Clone, Copy)]
struct Sizes {
    /// The dimensions of a query or key that come from the latent vector, and those that RoPE turns.
    plain: usize,
    rotated: usize,
    value: usize,
    latent: usize,
}

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    let angles = net.angles(10_000.0)?;
    let sizes = sizes(net, net.graph.width(angles))?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let h = attention(net, h, angles, sizes)?;
        x = net.residual(x, h);

        let h = net.norm(x, "ffn_norm")?;
        // Older files do not name the function, but only a sigmoid has a bias.
        let scoring = if net.tensors.has(&net.named("exp_probs_b.bias")) { Scoring::Sigmoid } else { Scoring::Softmax };
        let h = match net.has_experts()? {
            true => net.routed_and_shared_experts(h, scoring)?,
            false => net.feed_forward(h, Activation::Silu)?,
        };
        x = net.residual(x, h);
    }
    net.logits(x)
}

/// A GGUF gives the cache's sizes as those of a head, unless it is from before the latent cache.
fn sizes(net: &Net<'_>, rotated: usize) -> Result<Sizes> {
    let size = |key, default| net.settings.size(key, default, MAX_SIZE);
    let whole = size("attention.key_length_mla", Some(net.config.heads.size))?;
    Ok(Sizes {
        plain: size("attention.plain_length", Some(whole.saturating_sub(rotated)))?,
        rotated,
        value: size("attention.value_length_mla", net.settings.get("attention.value_length")?)?,
        latent: size("attention.kv_lora_rank", None)?,
    })
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value, sizes: Sizes) -> Result<Value> {
    let Sizes { plain, rotated, latent, .. } = sizes;
    let count = net.config.heads.queries;
    let pairing =
        if net.settings.get("rope.interleaved")?.unwrap_or(true) { Pairing::Adjacent } else { Pairing::Halves };

    let [compressed, k_rotated] = net.fused_linear(h, "attn_kv_a_mqa", [latent, rotated])?;
    let [q_plain, q_rotated] = match net.settings.nonzero("attention.q_lora_rank")?.filter(|_| !net.has("attn_q")) {
        Some(rank) => {
            let [q] = net.linear(h, [("attn_q_a", rank as usize)])?;
            let q = net.norm_with(q, "attn_q_a_norm", INNER_EPSILON)?;
            net.interleaved_linear(q, "attn_q_b", count, [plain, rotated])?
        }
        None => net.interleaved_linear(h, "attn_q", count, [plain, rotated])?,
    };
    let compressed = net.norm_with(compressed, "attn_kv_a_norm", INNER_EPSILON)?;
    let k_rotated = net.graph.rope(k_rotated, angles, rotated, pairing);
    let k = net.graph.join(compressed, k_rotated, 1);

    // The matrix that would expand the keys goes to the queries instead, and that for the values comes afterwards.
    let [to_latent, to_values] = expansions(net, sizes, count)?;
    let q_latent = net.graph.matmul_heads(q_plain, to_latent, count);
    let q_rotated = net.graph.rope(q_rotated, angles, rotated, pairing);
    let q = net.graph.join(q_latent, q_rotated, count);

    let scale = (net.yarn_gain.powi(2) / ((plain + rotated) as f64).sqrt()) as f32;
    let heads = Heads { scale, ..Heads::new(count, 1, latent + rotated) };
    let temperature = if net.unconverted { None } else { net.temperature()? };
    let form = AttentionForm { latent: Some(latent), temperature, ..AttentionForm::default() };
    let attended = net.graph.attend([q, k], None, heads, form);
    let values = net.graph.matmul_heads(attended, to_values, count);
    net.attention_output(values)
}

/// For each head, the transpose of the matrix from the latent vector to its key, and the matrix to its value.
fn expansions(net: &mut Net<'_>, Sizes { plain, value, latent, .. }: Sizes, count: usize) -> Result<[Weight; 2]> {
    if net.has("attn_k_b") {
        net.tensors.pass_over(&net.named("attn_kv_b.weight"));
        let keys = net.tensors.rows(&net.named("attn_k_b.weight"), &[plain, latent, count], &[0..latent * count; 1])?;
        let values =
            net.tensors.rows(&net.named("attn_v_b.weight"), &[latent, value, count], &[0..value * count; 1])?;
        return Ok([keys, values]);
    }
    let name = net.named("attn_kv_b.weight");
    let each = plain + value;
    let keys = net.tensors.transposed(&name, [latent, each, count], [0, 1], plain)?;
    let runs = Vec::from_iter((0..count).map(|head| head * each + plain..(head + 1) * each));
    Ok([keys, net.tensors.rows(&name, &[latent, count * each], &runs)?])
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming {
        model_types: &["deepseek_v2"],
        settings: &[EXPERT_SETTINGS, GROUPED_SETTINGS, SETTINGS],
        defaults: || {
            json!({
                "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
                "v_head_dim": 128, "rms_norm_eps": 1e-6, "n_routed_experts": 64, "n_shared_experts": 2,
            })
        },
        amend: |config| {
            if config["topk_method"] != "group_limited_greedy" {
                config["n_group"].take();
            }
        },
        ..FOLDER
    },
    Naming {
        model_types: &["deepseek_v3", "kimi_k2"],
        defaults: || {
            json!({
                "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
                "v_head_dim": 128, "rms_norm_eps": 1e-6, "n_routed_experts": 256, "n_shared_experts": 1,
                "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
                "num_nextn_predict_layers": 1,
            })
        },
        ..FOLDER
    },
    Naming {
        model_types: &["glm4_moe_lite"],
        defaults: || {
            json!({
                "kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
                "v_head_dim": 256, "rms_norm_eps": 1e-5, "n_routed_experts": 64, "n_shared_experts": 1,
                "routed_scaling_factor": 1.8, "norm_topk_prob": true,
            })
        },
        ..FOLDER
    },
];

const FOLDER: Naming = Naming {
    architecture: "deepseek2",
    settings: &[
        EXPERT_SETTINGS,
        GROUPED_SETTINGS,
        NORMALISE_SETTING,
        SETTINGS,
        &[("rope_interleave", "rope.interleaved")],
    ],
    tensors: &[GROUPED_TENSORS, TENSORS],
    ..Naming::USUAL
};

const SETTINGS: Names = &[
    ("q_lora_rank", "attention.q_lora_rank"),
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("qk_nope_head_dim", "attention.plain_length"),
    ("qk_rope_head_dim", "attention.key_length"),
    ("v_head_dim", "attention.value_length_mla"),
];

const TENSORS: Names = &[
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
];
