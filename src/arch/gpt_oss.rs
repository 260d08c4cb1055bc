//! gpt-oss: attention with sinks, of which every other layer sees a window, and experts with biases and clamps.

use serde_json::json;

use super::{
    Net,
    attention::WINDOW_SETTINGS,
    mixture::{EXPERT_SETTINGS, Scoring},
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, Adjustment, AttentionForm, Experts, Heads, Pairing, Value, Weight},
};

const BASE: f64 = 150_000.0;

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.settings.only("swiglu_limit", 7.0)?;
    net.settings.only("swiglu_alpha", 1.702)?;
    // The published models turn YaRN's rounding off, which their GGUFs do not record.
    let is_published = net.settings.get("rope.freq_base")? == Some(BASE) && net.original_context()? == 4096;
    net.truncates_yarn = net.unconverted || !is_published;
    let window = net.window()?;
    let is_local = net.sliding_layers(2)?;
    let angles = net.angles(BASE)?;
    let mut x = net.embed()?;

    for (layer, is_local) in is_local.into_iter().enumerate() {
        net.begin_layer(layer)?;
        let heads = Heads { window: window.filter(|_| is_local), ..net.config.heads };
        let sinks = Some(net.singles("attn_sinks.weight", heads.queries, 0.0)?);

        let h = net.norm(x, "attn_norm")?;
        let qkv = net.queries_keys_values(h)?;
        let h = net.attention(qkv, angles, Pairing::Halves, heads, AttentionForm { sinks, ..AttentionForm::default() });
        let h = net.attention_output(h)?;
        x = net.residual(x, h);

        let h = net.norm(x, "post_attention_norm")?;
        let logits = net.router_logits(h)?;
        let routes = net.routes(logits, Scoring::Softmax, true)?;
        let experts = experts(net, h)?;
        let h = net.mix(h, routes, experts)?;
        x = net.residual(x, h);
    }
    net.logits(x)
}

fn experts(net: &mut Net<'_>, h: Value) -> Result<Experts> {
    let count = net.expert_count()?;
    let hidden = net.expert_width()?;
    let width = net.config.width;
    let [gate, up, down] = match net.unconverted {
        true => [
            of_folder(net, "ffn_gate_up_exps", [width, 2 * hidden, count], [0, 2])?,
            of_folder(net, "ffn_gate_up_exps", [width, 2 * hidden, count], [1, 2])?,
            of_folder(net, "ffn_down_exps", [hidden, width, count], [0, 1])?,
        ],
        false => [net.expert_stack("gate", h)?, net.expert_stack("up", h)?, net.expert_stack("down", h)?],
    };

    // A folder has the biases of a gate and of what it gates side by side, and a GGUF in two tensors.
    let names: &[&str] = if net.unconverted { &["gate_up"] } else { &["gate", "up"] };
    let each = 2 * hidden * count / names.len();
    let sources = Vec::from_iter(names.iter().map(|part| (net.named(&format!("ffn_{part}_exps.bias")), each)));
    let arrange = move |biases: &[Vec<f32>]| {
        let bias = |side: usize, at: usize| if let [both] = biases { both[2 * at + side] } else { biases[side][at] };
        (0..2 * count * hidden).map(|at| bias(at / hidden % 2, at / (2 * hidden) * hidden + at % hidden)).collect()
    };
    let inner = net.tensors.computed(&sources[0].0, [count, 2 * hidden], &sources, arrange)?;
    let name = net.named("ffn_down_exps.bias");
    let outer = net.tensors.computed(&name, [count, width], &[(name.clone(), count * width)], |it| it[0].clone())?;
    Ok(Experts {
        activation: Activation::ClampedSilu,
        inner: Some(Adjustment::Bias(inner)),
        outer: Some(Adjustment::Bias(outer)),
        ..Experts::new(gate, up, down, count)
    })
}

/// Every so many rows of a stack, which a folder has as MXFP4 or else transposed.
fn of_folder(net: &mut Net<'_>, name: &str, shape: [usize; 3], first_and_step: [usize; 2]) -> Result<Weight> {
    let name = net.named(name);
    let [columns, rows, count] = shape;
    match net.tensors.has(&format!("{name}.weight")) {
        true => net.tensors.transposed(&format!("{name}.weight"), [rows, columns, count], first_and_step, columns),
        false => net.tensors.microscaled(&name, shape, first_and_step),
    }
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["gpt_oss"],
    architecture: "gpt-oss",
    settings: &[
        WINDOW_SETTINGS,
        EXPERT_SETTINGS,
        &[("swiglu_limit", "swiglu_limit"), ("swiglu_alpha", "swiglu_alpha")],
    ],
    tensors: &[TENSORS],
    defaults: || {
        json!({
            "head_dim": 64, "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072, "sliding_window": 128,
            "num_experts_per_tok": 4,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096,
            },
        })
    },
    ..Naming::USUAL
}];

const TENSORS: Names = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj_blocks", "ffn_gate_up_exps.blocks"),
    ("mlp.experts.gate_up_proj_scales", "ffn_gate_up_exps.scales"),
    ("mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"),
    ("mlp.experts.down_proj_blocks", "ffn_down_exps.blocks"),
    ("mlp.experts.down_proj_scales", "ffn_down_exps.scales"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
];
