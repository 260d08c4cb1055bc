//! LFM2: in most layers, a short gated convolution takes the place of attention.

use serde_json::json;

use super::Net;
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, MAX_TAPS, Pairing, Value},
    network::SplitAxis,
};

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    let angles = net.angles(1_000_000.0)?;
    let mut x = net.embed()?;

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        let h = net.norm(x, "attn_norm")?;
        let h = if net.has("shortconv.conv") { convolution(net, h)? } else { attention(net, h, angles)? };
        x = net.residual(x, h);

        // A `config.json` gives this width before a rounding that depends on three more settings.
        if let Some(&[_, hidden]) = net.tensors.shape(&net.named("ffn_gate.weight")).filter(|_| net.unconverted) {
            net.config.hidden = hidden;
        }
        let h = net.norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Activation::Silu)?;
        x = net.residual(x, h);
    }
    net.begin_head();
    let x = net.norm(x, "token_embd_norm")?;
    net.output(x)
}

fn convolution(net: &mut Net<'_>, h: Value) -> Result<Value> {
    let width = net.config.width;
    let length = net.settings.size("shortconv.l_cache", Some(3), MAX_TAPS)?;
    let taps = net.tensors.taps(&net.named("shortconv.conv.weight"), length, width)?;

    let [b, c, x] = net.fused_linear(h, "shortconv.in_proj", [width; 3])?;
    let y = net.graph.multiply(b, x);
    let y = net.graph.convolve(y, taps);
    let y = net.graph.multiply(c, y);
    net.project_back(y, "shortconv.out_proj", SplitAxis::Columns)
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let qkv = net.queries_keys_values(h)?;
    let qkv = net.norm_heads(qkv)?;
    net.attend(qkv, angles, Pairing::Halves, net.config.heads)
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["lfm2"],
    architecture: "lfm2",
    settings: &[SETTINGS],
    tensors: &[TENSORS],
    defaults: || json!({"norm_eps": 1e-5, "max_position_embeddings": 128_000}),
    ..Naming::USUAL
}];

const SETTINGS: Names = &[
    ("block_ff_dim", "feed_forward_length"),
    ("norm_eps", "attention.layer_norm_rms_epsilon"),
    ("conv_L_cache", "shortconv.l_cache"),
    ("tie_embedding", "tied_output"),
];

const TENSORS: Names = &[
    ("embedding_norm", "token_embd_norm"),
    ("operator_norm", "attn_norm"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("ffn_norm", "ffn_norm"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w2", "ffn_down"),
    ("feed_forward.w3", "ffn_up"),
];
