//! Gemma 4: Gemma 3 with larger heads in its global layers. Some models have experts beside each feed-forward
//! network. The E models look up an embedding in every layer, and their last layers reuse earlier caches.

use serde_json::json;

use super::{
    Net,
    attention::WINDOW_SETTINGS,
    config::MAX_SIZE,
    gemma3,
    mixture::{EXPERT_SETTINGS, Scoring},
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, Heads, Norm, Pairing, Value},
    network::SplitAxis,
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let layers = net.config.layers;
    let width = net.config.width;
    if let Some("all") = net.settings.get("bidirectional")? {
        return Err(net.settings.unsupported("bidirectional", "all"));
    }
    let window = net.window()?;
    let mut is_local = net.sliding_layers(6)?;
    // As in `transformers`, whatever the settings say.
    is_local[layers - 1] &= !net.unconverted;
    let first_sharing = layers.saturating_sub(net.settings.get("attention.shared_kv_layers")?.unwrap_or(0));
    let has_own_inputs = net.settings.nonzero("embedding_length_per_layer_input")?.is_some();

    // By whether a layer is local: its angles, and the last attention that has a cache.
    let mut angles = [None; 2];
    let mut cached = [None; 2];
    let x = net.embed()?;
    let mut x = net.graph.scale(x, (width as f32).sqrt());
    let mut embedded = None;

    for (layer, is_local) in is_local.into_iter().enumerate() {
        net.begin_layer(layer)?;
        net.config.heads = Heads { scale: 1.0, window: window.filter(|_| is_local), ..heads(net, is_local)? };
        let kind = usize::from(is_local);
        let angles = *match &mut angles[kind] {
            Some(known) => known,
            unknown if is_local => unknown.insert(net.local_angles(10_000.0)?),
            unknown => unknown.insert(net.angles(1_000_000.0)?),
        };

        let h = net.norm(x, "attn_norm")?;
        let h = match cached[kind].filter(|_| layer >= first_sharing) {
            Some(earlier) => shared_attention(net, h, angles, earlier)?,
            None => *cached[kind].insert(attention(net, h, angles)?),
        };
        let h = net.attention_output(h)?;
        let h = net.norm(h, "post_attention_norm")?;
        x = net.residual(x, h);

        if layer >= first_sharing && net.settings.get("doubles_shared_layers")? == Some(true) {
            net.config.hidden *= 2;
        }
        let mut h = feed_forward(net, x)?;
        if has_own_inputs {
            x = net.residual(x, h);
            h = own_input(net, x, layer, &mut embedded)?;
        }
        let scale = net.named("layer_output_scale.weight");
        let sum = net.graph.add(x, h);
        let scaled = if net.tensors.has(&scale) { net.scale_by(sum, scale)? } else { sum };
        x = net.end_block(h, scaled);
    }
    let logits = net.logits(x)?;
    net.soft_cap(logits)
}

/// A GGUF gives the global layers' size first. A folder gives the local ones', unless it lists each layer's.
fn heads(net: &Net<'_>, is_local: bool) -> Result<Heads> {
    let usual = net.config.heads;
    let size = |key, default| net.settings.size(key, Some(default), MAX_SIZE);
    if !net.unconverted {
        return Ok(Heads {
            size: if is_local { size("attention.key_length_swa", usual.size)? } else { usual.size },
            ..usual
        });
    }
    if is_local || net.settings.get::<&str>("per_layer_config")?.is_some() {
        return Ok(usual);
    }
    let has_own_count = net.settings.get("attention.keys_are_values")?.unwrap_or(false);
    let keys = if has_own_count { size("attention.global_head_count_kv", usual.keys)? } else { usual.keys };
    Ok(Heads { keys, size: size("attention.global_key_length", 512)?, ..usual })
}

fn queries(net: &mut Net<'_>, q: Value, angles: Value) -> Result<Value> {
    let q = net.norm_runs(q, "attn_q_norm", net.config.heads.size)?;
    Ok(net.rotate(q, angles, Pairing::Halves))
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let heads = net.config.heads;
    let [q, k] = net.linear(h, [("attn_q", heads.queries * heads.size), ("attn_k", heads.cache_width())])?;
    let [v] = if net.has("attn_v") { net.linear(h, [("attn_v", heads.cache_width())])? } else { [k] };
    let q = queries(net, q, angles)?;
    let k = net.norm_runs(k, "attn_k_norm", heads.size)?;
    let k = net.rotate(k, angles, Pairing::Halves);
    let v = net.plain_norm(v, heads.size, 1.0)?;
    Ok(net.graph.attention(q, k, v, heads))
}

fn shared_attention(net: &mut Net<'_>, h: Value, angles: Value, earlier: Value) -> Result<Value> {
    // Some checkpoints have these in every layer.
    for name in ["attn_k", "attn_v", "attn_k_norm"] {
        net.tensors.pass_over(&net.named(&format!("{name}.weight")));
    }
    let heads = net.config.heads;
    let [q] = net.linear(h, [("attn_q", heads.queries * heads.size)])?;
    let q = queries(net, q, angles)?;
    Ok(net.graph.attend_again(q, heads, earlier))
}

fn feed_forward(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let h = if net.has_experts()? {
        // Each half is normed, so only one can be shared among devices. The experts are the larger.
        let routed = experts(net, x)?;
        let routed = net.norm(routed, "post_ffw_norm_2")?;
        let h = net.norm(x, "ffn_norm")?;
        let h = net.unsplit(|net| net.feed_forward(h, Activation::Gelu))?;
        let h = net.norm(h, "post_ffw_norm_1")?;
        net.graph.add(routed, h)
    } else {
        let h = net.norm(x, "ffn_norm")?;
        net.feed_forward(h, Activation::Gelu)?
    };
    net.norm(h, "post_ffw_norm")
}

fn experts(net: &mut Net<'_>, x: Value) -> Result<Value> {
    let width = net.config.width;
    let gain = net.tensors.matrix(&net.named("ffn_gate_inp.scale"), 1, width)?;
    let h = net.graph.rms_norm(x, Norm::new(gain, net.config.epsilon));
    let router = net.weight("ffn_gate_inp", net.expert_count()?, width)?;
    let logits = net.graph.matmul(h, router);
    let logits = net.graph.scale(logits, (width as f32).sqrt().recip());
    let routes = net.routes(logits, Scoring::Softmax, true)?;
    let h = net.norm(x, "pre_ffw_norm_2")?;
    net.gated_experts(h, routes, Activation::Gelu)
}

/// What a layer makes of its own embedding of the token, and of its projection of the common one.
fn own_input(net: &mut Net<'_>, x: Value, layer: usize, embedded: &mut Option<Value>) -> Result<Value> {
    let width = net.config.width;
    let size = net.settings.size("embedding_length_per_layer_input", None, MAX_SIZE)?;
    let all = net.config.layers * size;
    let own = layer * size..(layer + 1) * size;
    // A look-up of its own, which any device can repeat. The scales before and after the projection cancel.
    let common = net.tensors.matrix("token_embd.weight", net.vocabulary(), width)?;
    let embedded = *embedded.get_or_insert_with(|| net.graph.embed(common));
    let projection = net.tensors.rows("per_layer_model_proj.weight", &[width, all], std::slice::from_ref(&own))?;
    let projected = net.graph.matmul(embedded, projection);
    let gain = net.tensors.matrix("per_layer_proj_norm.weight", 1, size)?;
    let projected = net.graph.rms_norm(projected, Norm::new(gain, net.config.epsilon));

    // `(projected + looked_up * √size) / √2`, in an order that leaves no factor a step of its own.
    let table = net.tensors.columns("per_layer_token_embd.weight", [all, net.vocabulary()], own)?;
    let looked_up = net.graph.embed(table);
    let projected = net.graph.scale(projected, (size as f32).sqrt().recip());
    let input = net.graph.add(looked_up, projected);
    let input = net.graph.scale(input, (size as f32 / 2.0).sqrt());

    let [gate] = net.linear(x, [("inp_gate", size)])?;
    let h = net.graph.gated(gate, input, Activation::Gelu);
    // It is too small to be worth an exchange between devices.
    let h = net.unsplit(|net| net.project_back(h, "proj", SplitAxis::Columns))?;
    net.norm(h, "post_norm")
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    architecture: "gemma4",
    settings: &[WINDOW_SETTINGS, EXPERT_SETTINGS, gemma3::COMMON_SETTINGS, SETTINGS],
    tensors: &[gemma3::TENSORS, TENSORS],
    defaults: || {
        json!({
            "head_dim": 256, "rms_norm_eps": 1e-6, "max_position_embeddings": 131_072, "sliding_window": 512,
            "hidden_size_per_layer_input": 256, "hidden_activation": "gelu_pytorch_tanh",
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        })
    },
    // It heeds neither old key, and has experts only if it says so.
    amend: |config| {
        config["rope_scaling"].take();
        config["rope_theta"].take();
        if config["enable_moe_block"] != true {
            config["num_experts"].take();
        }
        gemma3::ignore_hidden_act(config);
    },
}];

const SETTINGS: Names = &[
    ("per_layer_config", "per_layer_config"),
    ("global_head_dim", "attention.global_key_length"),
    ("num_global_key_value_heads", "attention.global_head_count_kv"),
    ("attention_k_eq_v", "attention.keys_are_values"),
    ("num_kv_shared_layers", "attention.shared_kv_layers"),
    ("use_double_wide_mlp", "doubles_shared_layers"),
    ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ("top_k_experts", "expert_used_count"),
];

const TENSORS: Names = &[
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
];
