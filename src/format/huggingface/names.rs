//! The names of a folder's tensors.

use super::{Names, Naming};

const MODEL_TENSORS: Names = &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];

const LAYER_TENSORS: Names = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.w1", "ffn_gate"),
    ("mlp.w2", "ffn_down"),
    ("mlp.w3", "ffn_up"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// What stands before a module's name, in any order, in the checkpoints of whole models and of their parts.
const PREFIXES: [&str; 3] = ["model.", "language_model.", "backbone."];

/// A tensor's GGUF name, or else its own. `None` if it is no part of the text model, as an image encoder's is not.
pub(super) fn translate(name: &str, naming: &Naming) -> Option<String> {
    let mut name = name;
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    if let Some(rest) = name.strip_prefix("mtp.layers.0.") {
        return Some(format!("mtp.{}", in_layer(rest, naming)?));
    }
    match name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, rest)) => Some(format!("blk.{layer}.{}", in_layer(rest, naming)?)),
        None => in_tables(name, naming, MODEL_TENSORS),
    }
}

/// For what follows a layer's number.
fn in_layer(rest: &str, naming: &Naming) -> Option<String> {
    // Old checkpoints hold the rotary frequencies, which the settings determine.
    if rest.ends_with("rotary_emb.inv_freq") {
        return None;
    }
    let rest = rest.replacen("block_sparse_moe.", "mlp.", 1);
    let of_one_expert = rest.split_once(".experts.").and_then(|(owner, rest)| {
        let (expert, matrix) = rest.split_once('.').filter(|(expert, _)| expert.parse::<usize>().is_ok())?;
        let translated = in_tables(&format!("{owner}.{matrix}"), naming, LAYER_TENSORS)?;
        Some(translated.replacen('.', &format!(".{expert}."), 1))
    });
    Some(of_one_expert.or_else(|| in_tables(&rest, naming, LAYER_TENSORS)).unwrap_or(rest))
}

/// A table names either a module, whose `weight` and `bias` follow it, or one tensor in full.
fn in_tables(name: &str, naming: &Naming, usual: Names) -> Option<String> {
    let find = |name: &str| rows(naming, usual).find(|row| row.0 == name).map(|row| row.1);
    match name.rsplit_once('.').filter(|(_, parameter)| ["weight", "bias"].contains(parameter)) {
        Some((module, parameter)) => Some(format!("{}.{parameter}", find(module)?)),
        None => find(name).map(|it| if it.ends_with("_exps") { format!("{it}.weight") } else { it.to_owned() }),
    }
}

/// An architecture's own rows come first, and so hide the usual ones.
fn rows(naming: &Naming, usual: Names) -> impl Iterator<Item = &'static (&'static str, &'static str)> + use<> {
    naming.tensors.iter().copied().flatten().chain(usual)
}

/// What a folder would call the tensor of this GGUF name, but for the model's prefix.
pub(in crate::format) fn spelling(name: &str, naming: &Naming) -> String {
    let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let (prefix, name, usual) = match in_layer {
        Some((layer, rest)) => (format!("layers.{layer}."), rest, LAYER_TENSORS),
        None => (String::new(), name, MODEL_TENSORS),
    };
    let spelt = rows(naming, usual).find_map(|(theirs, ours)| {
        let rest = name.strip_prefix(ours).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        // An expert's number stands before its matrix there.
        Some(match (rest.get(1..).and_then(|it| it.split_once('.')), theirs.rsplit_once('.')) {
            (Some((expert, parameter)), Some((owner, matrix))) => {
                format!("{owner}.experts.{expert}.{matrix}.{parameter}")
            }
            _ => format!("{theirs}{rest}"),
        })
    });
    prefix + spelt.as_deref().unwrap_or(name)
}
