//! Qwen 4's preview: Qwen 3.5's layers on several residual streams, with sparse attention and n-gram embeddings.

use serde_json::{Value as Json, json};

use super::{
    Net,
    config::MAX_SIZE,
    mixture::{EXPERT_SETTINGS, NORMALISE_SETTING},
    ngrams, qwen35,
};
use crate::{
    Result,
    format::{Names, Naming},
    graph::{Activation, AttentionForm, Function, Heads, MAX_TAPS, Pairing, Value},
};

const MOST_STREAMS: usize = 64;

pub(super) fn build(net: &mut Net<'_>) -> Result<Value> {
    net.leave_out_prediction_blocks()?;
    net.gains_plus_one = net.unconverted;
    // A GGUF does not say, and llama.cpp takes the published model's.
    let output_gate = match net.settings.get("ssm.output_gate")? {
        Some("silu") => Activation::Silu,
        None if net.unconverted => Activation::Silu,
        Some("sigmoid") | None => Activation::Sigmoid,
        Some(other) => return Err(net.settings.unsupported("ssm.output_gate", other)),
    };
    let streams = net.settings.size("hyper_connection.count", None, MOST_STREAMS)?;
    let angles = net.angles(10_000.0)?;
    let x = net.embed()?;
    let mut x = net.graph.broadcast(x, 1, streams);

    for layer in 0..net.config.layers {
        net.begin_layer(layer)?;

        if net.has("ple_key") {
            let h = ngrams::layer(net, x)?;
            x = net.residual(x, h);
        }
        x = connect(net, x, "hc_attn", |net, h| match net.has("ssm_out") {
            true => qwen35::delta_net(net, h, output_gate),
            false => attention(net, h, angles),
        })?;
        x = connect(net, x, "hc_ffn", qwen35::experts)?;
    }
    net.begin_head();
    let normed = net.norm_in_groups(x, "output_hc_norm", net.config.width)?;
    let [down] = net.linear(normed, [("output_hc_down", low_rank(net)?)])?;
    let x = mix(net, normed, down, "output_hc")?;
    net.output(x)
}

/// A hyper-connection: `block` reads a mix of the streams, and each stream gets its own share of the result.
fn connect(
    net: &mut Net<'_>,
    x: Value,
    name: &str,
    block: impl FnOnce(&mut Net<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    let width = net.config.width;
    let streams = net.graph.width(x) / width;
    let rank = low_rank(net)?;
    let normed = net.norm_in_groups(x, &format!("{name}_norm"), width)?;
    let [down, shares] = match net.has(&format!("{name}_down_inject")) {
        true => net.fused_linear(normed, &format!("{name}_down_inject"), [rank, streams])?,
        false => net.linear(normed, [(&format!("{name}_down"), rank), (&format!("{name}_inject"), streams)])?,
    };
    let h = mix(net, normed, down, name)?;
    let h = block(net, h)?;

    let shares = net.graph.scale(shares, (streams as f32).recip());
    let shares = net.graph.broadcast(shares, width, 1);
    let copies = net.graph.broadcast(h, 1, streams);
    let injected = net.graph.gated(shares, copies, Activation::Sigmoid);
    let injected = net.graph.scale(injected, 2.0);
    let x = net.graph.add(x, injected);
    Ok(net.end_block(h, x))
}

/// The mean of the streams, each column behind a gate of low rank.
fn mix(net: &mut Net<'_>, normed: Value, down: Value, name: &str) -> Result<Value> {
    let streams = net.graph.width(normed) / net.config.width;
    let down = net.graph.scale(down, (streams as f32).recip());
    let down = net.graph.map(down, Function::Silu);
    let [gates] = net.linear(down, [(&format!("{name}_up"), net.graph.width(normed))])?;
    let gated = net.graph.gated(gates, normed, Activation::Sigmoid);
    let gated = net.graph.scale(gated, (streams as f32).recip());
    Ok(net.graph.reduce(gated, 1, streams))
}

fn low_rank(net: &Net<'_>) -> Result<usize> {
    net.settings.size("hyper_connection.low_rank", None, MAX_SIZE)
}

fn attention(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let heads = net.config.heads;
    let is_sparse = net.settings.nonzero("attention.compress_ratios")?.is_some();
    let blocks = is_sparse.then(|| select_blocks(net, h, angles)).transpose()?;
    let ([q, k, v], gate) = qwen35::heads_and_gate(net, h)?;
    let attended = match blocks {
        Some(blocks) => {
            let [q, k] = [q, k].map(|x| net.rotate(x, angles, Pairing::Halves));
            net.graph.attend_to_blocks([q, k, v], heads, blocks)
        }
        None => net.attention([q, k, v], angles, Pairing::Halves, heads, AttentionForm::default()),
    };
    net.gated_attention_output(attended, gate)
}

/// The indexer. A block's key is the mean of its tokens' keys, normed, and rotated as at its first position.
fn select_blocks(net: &mut Net<'_>, h: Value, angles: Value) -> Result<Value> {
    let block_rows = net.settings.size("attention.compress_ratios", None, MAX_TAPS)?;
    let budget = net.settings.size("attention.indexer.top_k", None, MAX_SIZE)?;
    let queries = net.settings.size("attention.indexer.head_count", None, MAX_SIZE)?;
    let size = net.settings.size("attention.indexer.key_length", None, MAX_SIZE)?;
    let [q, k] = match net.has("indexer.qk_proj") {
        true => net.fused_linear(h, "indexer.qk_proj", [queries * size, size])?,
        false => net.linear(h, [("indexer.q_proj", queries * size), ("indexer.k_proj", size)])?,
    };
    let q = net.norm_runs(q, "indexer.q_norm", size)?;
    let q = net.graph.rope(q, angles, size, Pairing::Halves);

    // At a block's last token, one convolution gives that mean, and another the angles of its first token.
    let mean = net.tensors.constant((block_rows as f32).recip(), block_rows * size)?;
    let k = net.graph.convolve(k, mean);
    let k = net.norm(k, "indexer.k_norm")?;
    let first_angles = net.delayed(angles, block_rows, move |_| block_rows - 1)?;
    let k = net.graph.rope(k, first_angles, size, Pairing::Halves);
    Ok(net.graph.select_blocks([q, k], Heads::new(queries, 1, size), block_rows, budget / block_rows))
}

pub(super) const FOLDERS: &[Naming] = &[Naming {
    model_types: &["qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"],
    architecture: "qwen4exp",
    settings: &[qwen35::SETTINGS, EXPERT_SETTINGS, NORMALISE_SETTING, SETTINGS, ngrams::SETTINGS],
    tensors: &[qwen35::TENSORS, TENSORS, ngrams::TENSORS],
    defaults,
    ..Naming::USUAL
}];

fn defaults() -> Json {
    let mut all = qwen35::defaults();
    let own = json!({
        "partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320,
        "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
    });
    own.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
    all
}

const SETTINGS: Names = &[
    ("output_gate_type", "ssm.output_gate"),
    ("hc_count", "hyper_connection.count"),
    ("hc_lowrank", "hyper_connection.low_rank"),
    ("indexer_n_heads", "attention.indexer.head_count"),
    ("indexer_head_dim", "attention.indexer.key_length"),
    ("indexer_budget", "attention.indexer.top_k"),
    ("indexer_compress_ratio", "attention.compress_ratios"),
];

const TENSORS: Names = &[
    ("hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("self_attn.indexer.index_qk_proj", "indexer.qk_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
];
