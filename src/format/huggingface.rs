//! Translates a Hugging Face folder's settings and tensor names into GGUF's.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::{Index, Metadata, Value, insert_once, safetensors};
use crate::{Error, Result, source::Folder};

const CONFIG: &str = "config.json";

/// Keys of `config.json`, and the GGUF keys that follow the architecture's name.
const SETTINGS: &[(&str, &str)] = &[
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("hidden_act", "hidden_activation"),
    ("tie_word_embeddings", "tied_output"),
];

/// These stand at the top of `config.json`, or in its `rope_scaling` or `rope_parameters`.
const ROPE_SETTINGS: &[(&str, &str)] = &[
    ("rope_theta", "rope.freq_base"),
    ("partial_rotary_factor", "rope.dimension_share"),
    ("type", "rope.scaling.type"),
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("low_freq_factor", "rope.scaling.low_freq_factor"),
    ("high_freq_factor", "rope.scaling.high_freq_factor"),
];

const MODEL_TENSORS: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

const LAYER_TENSORS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn read(folder: Folder) -> Result<Index> {
    let metadata = settings(&folder)?;
    let parts = folder.tensor_files()?;
    let mut tensors = BTreeMap::new();
    for (index, part) in parts.iter().enumerate() {
        for tensor in safetensors::read(part, index)? {
            // Old checkpoints store the rotary frequencies, which the settings already determine.
            if !tensor.name.ends_with("rotary_emb.inv_freq") {
                let key = gguf_name(&tensor.name).unwrap_or_else(|| tensor.name.clone());
                insert_once(&mut tensors, key, tensor, &part.name)?;
            }
        }
    }
    Ok(Index { metadata, tensors, parts, folder: Some(folder) })
}

fn settings(folder: &Folder) -> Result<Metadata> {
    let config: Json = folder.json(CONFIG)?.ok_or_else(|| folder.missing(CONFIG))?;
    let file = folder.name_of(CONFIG);
    let architecture = config["model_type"].as_str();
    let architecture = architecture.ok_or_else(|| Error::invalid_model(&file, "model_type is missing"))?;
    if !config["quantization_config"].is_null() {
        return Err(Error::unsupported(&file, "quantised safetensors are not supported; use a GGUF of this model"));
    }
    let mut values = BTreeMap::from([("general.architecture".to_owned(), Value::Text(architecture.to_owned()))]);
    let mut translate = |object: &Json, names: &[(&str, &str)]| {
        let present = names.iter().filter_map(|(from, to)| Some((to, to_value(&object[from])?)));
        values.extend(present.map(|(key, value)| (format!("{architecture}.{key}"), value)));
    };
    translate(&config, SETTINGS);
    for object in [&config, &config["rope_scaling"], &config["rope_parameters"]] {
        translate(object, ROPE_SETTINGS);
    }
    Ok(Metadata { file, values })
}

fn to_value(json: &Json) -> Option<Value> {
    match json {
        Json::Bool(flag) => Some(Value::Bool(*flag)),
        Json::Number(number) => number.as_i64().map(Value::Int).or(number.as_f64().map(Value::Float)),
        Json::String(text) => Some(Value::Text(text.clone())),
        Json::Array(items) => items.iter().map(to_value).collect::<Option<_>>().map(Value::List),
        Json::Null | Json::Object(_) => None,
    }
}

fn gguf_name(name: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], module| table.iter().find(|row| row.0 == module).map(|row| row.1);
    let (module, parameter) = name.rsplit_once('.')?;
    match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, module)) => Some(format!("blk.{layer}.{}.{parameter}", find(LAYER_TENSORS, module)?)),
        None => Some(format!("{}.{parameter}", find(MODEL_TENSORS, module)?)),
    }
}
