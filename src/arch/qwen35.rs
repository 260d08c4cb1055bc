//! Qwen3-Next and Qwen 3.5: in three layers of four, the gated delta rule takes the place of attention.

use serde_json::{Value as Json, json};

use super::{
    Net,
    config::MAX_SIZE,
    mixture::{EXPERT_SETTINGS, NORMALISE_SETTING, Scoring},
    recurrent::Kind,
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, AttentionForm, Heads, Pairing, Recurrence, RecurrentHeads, Rule, Value},
    network::SplitAxis,
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    net.gains_plus_one = net.unconverted;
    let angles = net.angles(10_000.0)?;
    let mut x = net.embed()?;

    for number in 0..net.config.layers {
        net.begin_layer(number)?;
        x = layer(net, x, angles)?;
    }
    net.logits(x)
}

pub(super) fn layer(net: &mut Net<'_>, x: Value, angles: Value) -> Result<Value> {
    let h = net.norm(x, "attn_norm")?;
    let h = if net.has("ssm_out") { delta_net(net, h, Activation::Silu)? } else { attention(net, h, angles)? };
    let x = net.residual(x, h);

    let h = net.norm(x, "post_attention_norm")?;
    let h = if net.has_experts()? { experts(net, h)? } else { net.feed_forward(h, Activation::Silu)? };
    Ok(net.residual(x, h))
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let (qkv, gate) = heads_and_gate(net, h)?;
    let attended = net.attention(qkv, angles, Pairing::Halves, net.config.heads, AttentionForm::default());
    net.gated_attention_output(attended, gate)
}

/// Normed queries and keys, values, and the gate that each head has after its query.
pub(super) fn heads_and_gate(net: &mut Net<'_>, h: Value) -> Result<([Value; 3], Value)> {
    let Heads { queries, keys, size, .. } = net.config.heads;
    let [q, gate] = net.interleaved_linear(h, "attn_q", queries, [size, size])?;
    let [k, v] = net.linear(h, [("attn_k", keys * size), ("attn_v", keys * size)])?;
    Ok((net.norm_heads([q, k, v])?, gate))
}

/// `activation` is that of the output gate.
pub(super) fn delta_net(net: &mut Net<'_>, h: Value, activation: Activation) -> Result<Value> {
    // The conversion to GGUF reorders the heads, but for Qwen3-Next.
    let shape = net.recurrent_heads(!net.unconverted && net.settings.architecture != "qwen3next")?;
    let RecurrentHeads { heads, key_heads, key_size, value_size, .. } = shape;
    let keys = key_heads * key_size;
    let values = heads * value_size;
    let [q, k, v, gate] = if net.has("ssm_in") {
        net.interleaved_linear(h, "ssm_in", key_heads, [key_size, key_size, values / key_heads, values / key_heads])?
    } else if net.has("attn_qkv_gate") {
        net.fused_linear(h, "attn_qkv_gate", [keys, keys, values, values])?
    } else {
        let [q, k, v] = net.fused_linear(h, "attn_qkv", [keys, keys, values])?;
        [q, k, v, net.linear(h, [("attn_gate", values)])?[0]]
    };
    let [beta, step] = if net.has("ssm_ba") {
        net.interleaved_linear(h, "ssm_ba", key_heads, [shape.group(); 2])?
    } else if net.has("ssm_beta_alpha") {
        net.fused_linear(h, "ssm_beta_alpha", [heads; 2])?
    } else {
        net.linear(h, [("ssm_beta", heads), ("ssm_alpha", heads)])?
    };
    let rule = Rule::Delta { beta, epsilon: net.config.epsilon };
    let parameters = net.recurrent_parameters(shape, Kind::Delta)?;
    let y = net.graph.recur(Recurrence { q, k, v, gate, step, rule, activation, shape, parameters, state: 0 });
    net.project_back(y, "ssm_out", SplitAxis::Heads)
}

/// Routed experts, beside a shared one that has a gate of its own.
pub(super) fn experts(net: &mut Net<'_>, h: Value) -> Result<Value> {
    let width = net.settings.size("expert_shared_feed_forward_length", Some(net.config.hidden), MAX_SIZE)?;
    let [logits, gate] = net.linear(h, [("ffn_gate_inp", net.expert_count()?), ("ffn_gate_inp_shexp", 1)])?;
    let routes = net.routes(logits, Scoring::Softmax, true)?;

    // The gate is one number, and so can come before the last product.
    let hidden = net.shared_hidden(h, width)?;
    let gate = net.graph.broadcast(gate, width, 1);
    let hidden = net.graph.gated(gate, hidden, Activation::Sigmoid);
    let shared = net.project_back(hidden, "ffn_down_shexp", SplitAxis::Columns)?;
    let routed = net.gated_experts(h, routes, Activation::Silu)?;
    Ok(net.graph.add(shared, routed))
}

pub(super) const FOLDERS: &[Naming] = &[
    Naming { model_types: &["qwen3_5", "qwen3_5_text"], architecture: "qwen35", settings: &[SETTINGS], ..FOLDER },
    Naming { model_types: &["qwen3_5_moe", "qwen3_5_moe_text"], architecture: "qwen35moe", ..FOLDER },
    Naming {
        model_types: &["qwen3_next"],
        architecture: "qwen3next",
        settings: &[SETTINGS, EXPERT_SETTINGS, NORMALISE_SETTING],
        ..FOLDER
    },
];

const FOLDER: Naming = Naming {
    settings: &[SETTINGS, EXPERT_SETTINGS],
    tensors: &[TENSORS, PREDICTION_TENSORS],
    defaults,
    ..Naming::USUAL
};

/// Those of the prediction block that are not in its layer.
const PREDICTION_TENSORS: Names = &[
    ("mtp.fc", "mtp.nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "mtp.nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "mtp.nextn.hnorm"),
    ("mtp.norm", "mtp.nextn.shared_head_norm"),
];

pub(super) fn defaults() -> Json {
    json!({
        "head_dim": 256, "rms_norm_eps": 1e-6, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    })
}

pub(super) const SETTINGS: Names = &[
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_value_head_dim", "ssm.head_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
];

pub(super) const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];
