//! Translates a Hugging Face folder's settings and tensor names into GGUF's.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::{Index, Metadata, Value, insert_once, safetensors};
use crate::{Error, Result, source::Folder};

const CONFIG: &str = "config.json";

/// Hugging Face's names for architectures, where GGUF's differ.
const ARCHITECTURES: &[(&str, &str)] = &[
    ("gemma3_text", "gemma3"),
    ("glm4_moe", "glm4moe"),
    ("mistral", "llama"),
    ("mixtral", "llama"),
    ("qwen3_moe", "qwen3moe"),
];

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
    ("hidden_activation", "hidden_activation"),
    ("tie_word_embeddings", "tied_output"),
    ("sliding_window", "attention.sliding_window"),
    ("sliding_window_pattern", "attention.sliding_window_pattern"),
    ("use_sliding_window", "use_sliding_window"),
    ("use_bidirectional_attention", "bidirectional"),
    ("query_pre_attn_scalar", "attention.query_scalar"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    ("clip_qkv", "attention.clamp_kqv"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
    ("num_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("norm_topk_prob", "expert_weights_norm"),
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
    ("attention_factor", "rope.scaling.magnitude"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
    ("mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("mrope_section", "rope.dimension_sections"),
    ("llama_4_scaling_beta", "attention.temperature_scale"),
    ("short_factor", "rope.scaling.short_factors"),
    ("long_factor", "rope.scaling.long_factors"),
];

const MODEL_TENSORS: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

/// Gemma has a norm before its feed-forward network too, so the one after attention is another.
const GEMMA_TENSORS: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

const GLM_SETTINGS: &[(&str, &str)] = &[
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("routed_scaling_factor", "expert_weights_scale"),
    ("first_k_dense_replace", "leading_dense_block_count"),
    ("num_mtp_layers", "nextn_predict_layers"),
    ("num_nextn_predict_layers", "nextn_predict_layers"),
];

const GLM_TENSORS: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("mlp.gate.e_score_correction", "exp_probs_b"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

const LFM2_SETTINGS: &[(&str, &str)] = &[
    ("block_ff_dim", "feed_forward_length"),
    ("norm_eps", "attention.layer_norm_rms_epsilon"),
    ("conv_L_cache", "shortconv.l_cache"),
    ("tie_embedding", "tied_output"),
];

const LFM2_TENSORS: &[(&str, &str)] = &[
    ("model.embedding_norm", "token_embd_norm"),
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

const LAYER_TENSORS: &[(&str, &str)] = &[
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
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.w1", "ffn_gate"),
    ("mlp.w2", "ffn_down"),
    ("mlp.w3", "ffn_up"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.router.layer", "ffn_gate_inp"),
    ("mlp.input_linear", "ffn_gate_up_exps"),
    ("mlp.output_linear", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// Parts of the names of tensors that text does not need: an image encoder's, and the rotary
/// frequencies of old checkpoints, which the settings already determine.
const UNUSED_TENSORS: &[&str] = &["vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq"];

pub(super) fn read(folder: Folder) -> Result<Index> {
    let metadata = settings(&folder)?;
    let own_names = match metadata.get("general.architecture")? {
        Some("gemma3") => GEMMA_TENSORS,
        Some("glm4moe") => GLM_TENSORS,
        Some("lfm2") => LFM2_TENSORS,
        _ => &[],
    };
    let parts = folder.tensor_files()?;
    let mut tensors = BTreeMap::new();
    for (index, part) in parts.iter().enumerate() {
        for tensor in safetensors::read(part, index)? {
            if !UNUSED_TENSORS.iter().any(|unused| tensor.name.contains(unused)) {
                let key = gguf_name(&tensor.name, own_names).unwrap_or_else(|| tensor.name.clone());
                insert_once(&mut tensors, key, tensor, &part.name)?;
            }
        }
    }
    Ok(Index { metadata, tensors, parts, folder: Some(folder) })
}

fn settings(folder: &Folder) -> Result<Metadata> {
    let outer: Json = folder.json(CONFIG)?.ok_or_else(|| folder.missing(CONFIG))?;
    let file = folder.name_of(CONFIG);
    let name = outer["model_type"].as_str().ok_or_else(|| Error::invalid_model(&file, "model_type is missing"))?;
    if !outer["quantization_config"].is_null() {
        return Err(Error::unsupported(&file, "quantised safetensors are not supported; use a GGUF of this model"));
    }
    let architecture = translate(ARCHITECTURES, name).unwrap_or(name);
    let config = if outer["text_config"].is_object() { &outer["text_config"] } else { &outer };
    let (rope, local_rope) = (&config["rope_parameters"], &config["rope_parameters"]["sliding_attention"]);
    let defaults = defaults(architecture);
    let own_settings = match architecture {
        "glm4moe" => GLM_SETTINGS,
        "lfm2" => LFM2_SETTINGS,
        _ => &[],
    };
    // Later ones win. As in `transformers`, a `rope_theta` at the top yields to one further in.
    let (theta, other_rope_settings) = ROPE_SETTINGS.split_at(1);
    let sources = [
        (&defaults, SETTINGS),
        (&defaults, ROPE_SETTINGS),
        (config, SETTINGS),
        (&defaults, own_settings),
        (config, own_settings),
        (config, theta),
        (&config["rope_scaling"], ROPE_SETTINGS),
        (rope, ROPE_SETTINGS),
        (&rope["full_attention"], ROPE_SETTINGS),
        (local_rope, &[("rope_theta", "rope.freq_base_swa")]),
        (config, other_rope_settings),
    ];
    let mut values = BTreeMap::new();
    for (object, names) in sources {
        values.extend(names.iter().filter_map(|(from, to)| Some((*to, to_value(&object[from])?))));
    }
    let kinds = config["layer_types"].as_array().map(|kinds| kinds.iter().map(|kind| kind == "sliding_attention"));
    if let Some(slides) = kinds.filter(|slides| architecture == "gemma3" || slides.clone().any(|slides| slides)) {
        values.insert("attention.sliding_window_pattern", Value::List(slides.map(Value::Bool).collect()));
    }
    // Qwen names a window, and then turns it off.
    if config["use_sliding_window"] == false {
        values.remove("attention.sliding_window");
    }
    if local_rope["rope_type"].as_str().is_some_and(|kind| kind != "default") {
        return Err(Error::unsupported(&file, "scaled RoPE in sliding layers is not supported; use another model"));
    }
    let values = values.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value));
    let named = ("general.architecture".to_owned(), Value::Text(architecture.to_owned()));
    Ok(Metadata { values: values.chain([named]).collect(), file })
}

/// What `transformers` assumes where a `config.json` is silent, and GGUF assumes otherwise.
fn defaults(architecture: &str) -> Json {
    match architecture {
        "gemma3" => json!({
            "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
            "max_position_embeddings": 131_072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        }),
        "glm4moe" => json!({
            "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": true,
            "num_mtp_layers": 1, "rms_norm_eps": 1e-5,
        }),
        "lfm2" => json!({"norm_eps": 1e-5, "max_position_embeddings": 128_000}),
        "granite" | "granitemoe" => json!({"attention_multiplier": 1.0}),
        "olmoe" => json!({"rms_norm_eps": 1e-5}),
        "qwen3moe" => json!({"norm_topk_prob": false}),
        _ => Json::Null,
    }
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

fn translate(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|row| row.0 == name).map(|row| row.1)
}

fn gguf_name(name: &str, own_names: &[(&str, &'static str)]) -> Option<String> {
    let name = name.replacen("language_model.", "", 1).replacen("block_sparse_moe.", "mlp.", 1);
    let name = name.replacen("correction_bias", "correction.bias", 1);
    let named = name.rsplit_once('.').filter(|(_, parameter)| ["weight", "bias"].contains(parameter));
    let (module, parameter) = named.unwrap_or((&name, "weight"));
    let Some((layer, module)) = module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) else {
        return Some(format!("{}.{parameter}", translate(own_names, module).or(translate(MODEL_TENSORS, module))?));
    };
    let module = match module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
        Some((expert, matrix)) => format!("{}.{expert}", translate(LAYER_TENSORS, &format!("mlp.{matrix}"))?),
        None => translate(own_names, module).or(translate(LAYER_TENSORS, module))?.to_owned(),
    };
    Some(format!("blk.{layer}.{module}.{parameter}"))
}
