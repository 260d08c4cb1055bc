//! Settings and folders as real models have them. What is right is what `transformers` does with each.

use std::fs;

use safetensors::{SafeTensors, tensor::TensorView};
use serde_json::{Value as Json, json};
use vkinfer::{Error, Model, ModelFile, Source};

use crate::support::{
    assert_close, assert_mentions,
    families::Family,
    gguf::{Tensor, Value},
    logits, on_cpu,
    tiny::Tiny,
    tokens,
};

/// A family whose published (0) or saved (1) config has these keys replaced.
fn with_keys(name: &str, spelling: usize, keys: Json) -> Family {
    let family = Family::named(name);
    let mut config = family.configs[spelling].clone();
    keys.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    family.configure(&config);
    family
}

fn refusal(family: &Family) -> Error {
    ModelFile::open(family.folder.path()).err().unwrap()
}

fn rewrite(family: &Family, change: impl FnOnce(&mut Vec<(String, TensorView<'_>)>)) {
    let path = family.folder.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    change(&mut tensors);
    fs::write(path, safetensors::serialize(tensors, None).unwrap()).unwrap();
}

#[test]
fn of_a_setting_in_two_spellings_the_one_counts_that_counts_in_transformers() {
    let linear = json!({"rope_type": "linear", "factor": 2.0});
    for (name, spelling, keys) in [
        ("llama", 1, json!({"rope_theta": 7.0})),
        // The old object replaces the new one whole, whose base goes with it.
        ("llama", 0, json!({"rope_parameters": {"rope_type": "yarn", "factor": 9.0, "rope_theta": 7.0}})),
        ("llama", 1, json!({"rope_scaling": {}})),
        ("llama", 1, json!({"rope_scaling": null})),
        ("llama", 0, json!({"rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 2.0}})),
        ("llama", 0, json!({"rope_scaling": null, "rope_parameters": linear})),
        ("qwen3", 0, json!({"rope_scaling": {"factor": 4.0}})),
        ("qwen35", 1, json!({"partial_rotary_factor": 0.5})),
        (
            "qwen2",
            0,
            json!({"original_max_position_embeddings": 32, "rope_scaling": {
            "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "beta_fast": 2}}),
        ),
        ("gemma3", 1, json!({"sliding_window_pattern": 3, "rope_local_base_freq": 7.0, "rope_theta": 7.0})),
        ("gemma3", 0, json!({"hidden_act": "gelu"})),
        ("gemma4", 1, json!({"global_head_dim": 64, "rope_scaling": linear})),
        ("minimax-m2", 1, json!({"rotary_dim": 8})),
        ("nemotron_h", 1, json!({"num_hidden_layers": 9, "hybrid_override_pattern": "MM"})),
    ] {
        println!("{keys}");
        let family = with_keys(name, spelling, keys);
        family.check(&family.load(&on_cpu()));
    }
}

#[test]
fn a_setting_that_this_model_does_not_heed_changes_nothing() {
    for (name, keys) in [
        ("llama", json!({"sliding_window": 3, "logits_scaling": 2.0, "num_experts": 4, "clip_qkv": 8.0})),
        ("qwen2", json!({"use_sliding_window": true, "max_window_layers": 2})),
        ("qwen3", json!({"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6], "mscale_all_dim": 1.0}})),
        ("deepseek v2", json!({"norm_topk_prob": true})),
        ("llama", json!({"num_key_value_heads": [2, 2], "intermediate_size": [96, 96]})),
    ] {
        let family = with_keys(name, 0, keys);
        family.check(&family.load(&on_cpu()));
    }
}

#[test]
fn a_config_may_have_numbers_that_only_python_writes() {
    let family = with_keys("nemotron_h", 0, json!({"time_step_limit": [0.0, 1234.5], "note": "NaN \" Infinity"}));
    assert_mentions(refusal(&family), &["time_step_limit"]);
    let path = family.folder.path().join("config.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("1234.5", "Infinity")).unwrap();
    family.check(&family.load(&on_cpu()));
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_never_ignored() {
    for (name, keys, named) in [
        ("olmoe", json!({"clip_qkv": 8.0}), "clip_qkv"),
        ("llama", json!({"hidden_act": "relu"}), "hidden_act = \"relu\""),
        ("llama", json!({"rope_scaling": {"rope_type": "novel", "factor": 2.0}}), "rope_scaling.rope_type"),
        ("llama", json!({"rms_norm_eps": [0.1, 0.2]}), "rms_norm_eps = [differing by layer]"),
        ("gpt-oss", json!({"swiglu_limit": 9.0}), "swiglu_limit"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma4", json!({"layer_types": ["chunked_attention", "full_attention"]}), "layer_types"),
        ("qwen35", json!({"quantization_config": {"quant_method": "fp8"}}), "quantised safetensors"),
        ("llama", json!({"model_type": "novel"}), "model_type \"novel\""),
    ] {
        let error = refusal(&with_keys(name, 0, keys));
        assert!(matches!(error, Error::Unsupported { .. }), "{error}");
        assert_mentions(error, &[named, "config.json"]);
    }
    let capped = Tiny::usual().gguf().with("llama.attn_logit_softcapping", Value::F32(50.0));
    assert_mentions(
        ModelFile::open(Source::memory(capped.bytes())).unwrap_err(),
        &["llama.attn_logit_softcapping = 50"],
    );
}

#[test]
fn an_error_about_a_folder_names_its_own_key_or_tensor() {
    for (name, keys, named) in [
        ("llama", json!({"rope_scaling": "linear"}), "rope_scaling should be an object"),
        ("gemma3", json!({"rope_parameters": [1]}), "rope_parameters should be an object"),
        ("llama", json!({"rope_scaling": {"type": "linear"}}), "rope_scaling.factor is missing"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": {"a": 1}}}), "rope_scaling.factor should be"),
        ("llama", json!({"hidden_size": null}), "hidden_size is missing"),
        ("llama", json!({"num_attention_heads": "4"}), "num_attention_heads should be a whole number"),
        ("llama", json!({"num_hidden_layers": 3}), "\"layers.2.input_layernorm.weight\" is missing"),
        ("llama", json!({"num_key_value_heads": [2, 1]}), "layers.1.self_attn.k_proj.weight\" has the shape [32, 64]"),
        ("qwen35", json!({"linear_num_key_heads": 3}), "linear_num_key_heads does not divide"),
        ("gemma4", json!({"layer_types": ["full_attention"]}), "layer_types has 1 entries for 2 layers"),
        ("qwen3", json!({"tie_word_embeddings": false}), "\"lm_head.weight\" is missing"),
    ] {
        assert_mentions(refusal(&with_keys(name, 0, keys)), &[named, "config.json"]);
    }
    let family = Family::named("mistral");
    family.configure(&json!({"model_type": "mistral3", "text_config": {"hidden_size": "wide"}}));
    assert_mentions(refusal(&family), &["text_config.hidden_size"]);
}

/// Numbers at their limits, and values of every other kind.
#[test]
fn no_value_of_any_setting_is_worse_than_an_error() {
    let odd = [json!(0), json!(1), json!(3), json!(1 << 24), json!(u64::MAX >> 1), json!(-1.5), json!([]), json!("x")];
    let mut refusals = 0;
    for name in ["qwen4exp", "gemma4 e", "gemma4 experts", "gpt-oss mxfp4", "deepseek v3", "nemotron_h_moe latent"] {
        let family = Family::named(name);
        for key in family.configs[0].as_object().unwrap().keys() {
            for value in &odd {
                let mut config = family.configs[0].clone();
                config[key] = value.clone();
                family.configure(&config);
                println!("{name}: {key} = {value}");
                refusals += usize::from(ModelFile::open(family.folder.path()).is_err());
            }
        }
    }
    assert!(refusals > 500);
}

#[test]
fn a_folder_loads_whichever_tied_tensor_it_has_and_whatever_lies_beside_it() {
    let family = Family::named("qwen3");
    rewrite(&family, |tensors| {
        let spare = tensors[0].1.clone();
        for (name, _) in tensors.iter_mut() {
            *name = name.replace("model.embed_tokens", "lm_head").replace("model.", "model.language_model.");
        }
        let extras = ["model.visual.blocks.0.norm.weight", "mtp.layers.0.input_layernorm.weight", "score.weight"];
        tensors.extend(extras.map(|name| (name.to_owned(), spare.clone())));
        tensors.push(("model.layers.0.self_attn.left_over".into(), spare));
        let counter = TensorView::new(safetensors::Dtype::I64, vec![1], &[0; 8]).unwrap();
        tensors.push(("model.audio_tower.steps".into(), counter));
    });
    let stale = json!({"weight_map": {"lm_head.weight": "model-00002-of-00002.safetensors"}});
    fs::write(family.folder.path().join("model.safetensors.index.json"), stale.to_string()).unwrap();
    family.check(&family.load(&on_cpu()));
}

#[test]
fn the_text_part_of_a_model_that_takes_images_loads_from_its_published_layout() {
    for (name, whole) in [
        ("mistral", "mistral3"),
        ("mistral3", "mistral3"),
        ("qwen35moe", "qwen3_5_moe"),
        ("gemma4 e", "gemma4"),
        ("deepseek v3", "kimi_k25"),
    ] {
        let family = Family::named(name);
        family.configure(&json!({"model_type": whole, "text_config": family.configs[1], "vision_config": {}}));
        rewrite(&family, |tensors| tensors.iter_mut().for_each(|(name, _)| *name = format!("language_model.{name}")));
        family.check(&family.load(&on_cpu()));
    }
}

#[test]
fn settings_and_tensors_of_a_gguf_that_have_no_effect_are_no_reason_to_refuse() {
    let tiny = Tiny::usual();
    let mut with_encoders = tiny.gguf();
    for name in ["v.blk.0.attn_q.weight", "a.blk.0.attn_q.weight", "mm.projection.weight"] {
        with_encoders.tensors.push(Tensor { name: name.into(), type_id: 0, shape: vec![8], bytes: vec![0; 32] });
    }
    let mut mistral3 = tiny.gguf().with("general.architecture", "mistral3");
    mistral3.settings.iter_mut().for_each(|(key, _)| *key = key.replace("llama.", "mistral3."));
    let by_layer = tiny.gguf().with("llama.attention.head_count_kv", Value::List(vec![Value::U32(2); 3]));
    // The converter writes these, and llama.cpp reads them for no dense model.
    let unread = tiny
        .gguf()
        .with("llama.rope.scaling.yarn_attn_factor", Value::F32(0.88))
        .with("llama.expert_group_count", Value::U32(4))
        .with("llama.rope.dimension_sections", Value::List(vec![Value::U32(2); 4]));
    for gguf in [with_encoders, mistral3, by_layer, unread] {
        let model = Model::load(Source::memory(gguf.bytes()), &on_cpu()).unwrap();
        assert_close(&logits(&model, &tokens(5)), &tiny.logits(&tokens(5)));
    }
}
