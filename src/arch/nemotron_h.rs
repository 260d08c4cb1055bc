//! Nemotron-H: each layer is one block, of Mamba 2, of attention without RoPE, or of networks without gates.

use serde_json::{Value as Json, json};

use super::{
    Net,
    config::MAX_SIZE,
    mixture::{EXPERT_SETTINGS, GROUPED_SETTINGS, NORMALISE_SETTING, Scoring},
    recurrent::Kind,
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, Experts, Function, Pairing, Recurrence, RecurrentHeads, Rule, Value},
    network::SplitAxis,
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    net.settings.only("hidden_activation", "relu2")?;
    net.settings.only("ssm.activation", "silu")?;
    net.settings.only("ssm.limits_steps", false)?;
    // It has one shared expert, whatever this says.
    net.settings.pass_over(&["expert_shared_count"]);
    let angles = net.no_angles();
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let h = if net.has("ssm_in") {
            mamba(net, h)?
        } else if net.has("attn_output") {
            let qkv = net.queries_keys_values(h)?;
            net.attend(qkv, angles, Pairing::Halves, net.config.heads)?
        } else if net.has("ffn_gate_inp") {
            experts(net, h)?
        } else {
            feed_forward(net, h, "", net.config.hidden)?
        };
        x = net.residual(x, h);
    }
    net.logits(x)
}

fn mamba(net: &mut Net<'_>, h: Value) -> Result<Value> {
    let shape = net.recurrent_heads(false)?;
    let RecurrentHeads { heads, key_heads, key_size, value_size, .. } = shape;
    let keys = key_heads * key_size;
    let values = heads * value_size;
    let [gate, v, k, q, step] = net.fused_linear(h, "ssm_in", [values, values, keys, keys, heads])?;
    let parameters = net.recurrent_parameters(shape, Kind::Mamba)?;
    let activation = Activation::Silu;
    let y =
        net.graph.recur(Recurrence { q, k, v, gate, step, rule: Rule::Mamba, activation, shape, parameters, state: 0 });
    let y = net.norm_in_groups(y, "ssm_norm", values / key_heads)?;
    net.project_back(y, "ssm_out", SplitAxis::Heads)
}

fn feed_forward(net: &mut Net<'_>, h: Value, suffix: &str, hidden: usize) -> Result<Value> {
    let [up] = net.linear(h, [(&format!("ffn_up{suffix}"), hidden)])?;
    let up = net.graph.map(up, Function::ReluSquared);
    net.project_back(up, &format!("ffn_down{suffix}"), SplitAxis::Columns)
}

fn experts(net: &mut Net<'_>, h: Value) -> Result<Value> {
    let hidden = net.settings.size("expert_shared_feed_forward_length", None, MAX_SIZE)?;
    let logits = net.router_logits(h)?;
    let routes = net.routes(logits, Scoring::Sigmoid, false)?;
    let Some(latent) = net.settings.get("moe_latent_size")?.filter(|&size| size > 0) else {
        let shared = feed_forward(net, h, "_shexp", hidden)?;
        let routed = routed_experts(net, h, routes)?;
        return Ok(net.graph.add(shared, routed));
    };
    // The routed experts work in a narrower space, so their sum cannot share an exchange with the shared one's.
    let [narrow] = net.linear(h, [("ffn_latent_down", latent)])?;
    let routed = routed_experts(net, narrow, routes)?;
    let [routed] = net.linear(routed, [("ffn_latent_up", net.config.width)])?;
    let shared = net.unsplit(|net| feed_forward(net, h, "_shexp", hidden))?;
    Ok(net.graph.add(shared, routed))
}

fn routed_experts(net: &mut Net<'_>, h: Value, routes: Value) -> Result<Value> {
    let up = net.expert_stack("up", h)?;
    let down = net.expert_stack("down", h)?;
    // What gates itself through a ReLU is squared.
    let experts = Experts { activation: Activation::Relu, ..Experts::new(up, up, down, net.expert_count()?) };
    let routed = net.mix(h, routes, experts)?;
    net.scale_routed(routed)
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["nemotron_h"],
    architecture: "nemotron_h",
    settings: &[EXPERT_SETTINGS, GROUPED_SETTINGS, NORMALISE_SETTING, SETTINGS],
    tensors: &[TENSORS],
    defaults: || {
        json!({
            "head_dim": 128, "layer_norm_epsilon": 1e-5, "conv_kernel": 4, "ssm_state_size": 128, "n_groups": 8,
            "mamba_num_heads": 128, "mamba_head_dim": 64, "norm_topk_prob": true,
        })
    },
    amend,
}];

fn amend(config: &mut Json) {
    config["hidden_act"].take();
    config.as_object_mut().and_then(|config| config.remove("rms_norm_eps"));
    // The list of layers counts, and not their stated number.
    let listed = config["layers_block_type"].as_array().or(config["layer_types"].as_array()).map(Vec::len);
    if let Some(layers) = listed.or(config["hybrid_override_pattern"].as_str().map(str::len)) {
        config["num_hidden_layers"] = layers.into();
    }
    let limit = config.get("mamba_dt_limit").unwrap_or(&config["time_step_limit"]);
    let is_limited = limit[0].as_f64().is_some_and(|least| least > 0.0) || limit[1].is_number();
    config["time_step_limit"] = is_limited.into();
}

const SETTINGS: Names = &[
    ("layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    ("mlp_hidden_act", "hidden_activation"),
    ("mamba_hidden_act", "ssm.activation"),
    ("time_step_limit", "ssm.limits_steps"),
    ("conv_kernel", "ssm.conv_kernel"),
    ("mamba_d_conv", "ssm.conv_kernel"),
    ("n_groups", "ssm.group_count"),
    ("mamba_n_groups", "ssm.group_count"),
    ("ssm_state_size", "ssm.state_size"),
    ("mamba_num_heads", "ssm.time_step_rank"),
    ("mamba_head_dim", "ssm.head_size"),
    ("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("moe_latent_size", "moe_latent_size"),
];

const TENSORS: Names = &[
    ("embeddings", "token_embd"),
    ("norm_f", "output_norm"),
    ("norm", "attn_norm"),
    ("mixer.in_proj", "ssm_in"),
    ("mixer.conv1d", "ssm_conv1d"),
    ("mixer.dt_bias", "ssm_dt.bias"),
    ("mixer.A_log", "ssm_a"),
    ("mixer.D", "ssm_d"),
    ("mixer.norm", "ssm_norm"),
    ("mixer.out_proj", "ssm_out"),
    ("mixer.q_proj", "attn_q"),
    ("mixer.k_proj", "attn_k"),
    ("mixer.v_proj", "attn_v"),
    ("mixer.o_proj", "attn_output"),
    ("mixer.up_proj", "ffn_up"),
    ("mixer.down_proj", "ffn_down"),
    ("mixer.gate", "ffn_gate_inp"),
    ("mixer.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mixer.experts.up_proj", "ffn_up_exps"),
    ("mixer.experts.down_proj", "ffn_down_exps"),
    ("mixer.shared_experts.up_proj", "ffn_up_shexp"),
    ("mixer.shared_experts.down_proj", "ffn_down_shexp"),
    ("mixer.fc1_latent_proj", "ffn_latent_down"),
    ("mixer.fc2_latent_proj", "ffn_latent_up"),
];
