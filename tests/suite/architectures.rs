//! Each architecture against `transformers`.

use std::sync::{Arc, OnceLock};

use serde_json::json;
use vkinfer::{Canceller, Error, Model, ModelFile, Source};

use crate::support::{
    assert_close, assert_mentions,
    devices::{Altered, Gpus},
    families::Family,
    gguf::{Tensor, Value},
    logits, on_cpu, options,
    tiny::Tiny,
    tokens,
};

#[test]
fn every_architecture_matches_transformers_in_both_spellings_of_its_settings() {
    for family in Family::all() {
        for (config, batch) in family.configs.iter().zip([1, 10]) {
            family.configure(config);
            let mut options = on_cpu();
            options.batch = Some(batch);
            family.check(&family.load(&options));
        }
    }
}

#[test]
fn every_architecture_matches_transformers_from_the_gguf_that_llama_cpp_converts_it_to() {
    for mut family in Family::all().filter(Family::has_gguf) {
        let source = Source::memory(family.convert().bytes());
        family.check(&family.load_from(source, &on_cpu()));
    }
}

#[test]
fn every_architecture_matches_transformers_on_a_gpu() {
    let gpus = Gpus::open(1);
    let mut options = options(&gpus);
    // One step of a prompt, and one of decoding.
    options.batch = Some(23);
    Family::all().for_each(|family| family.check(&family.load(&options)));
}

#[test]
fn a_window_has_a_cache_of_its_own_size_and_survives_any_rewind() {
    let (family, tokens, mut options) = (Family::named("gemma3"), Family::tokens(), on_cpu());
    options.batch = Some(4);
    let model = family.load(&options);
    // Two layers with a window of 5 and room for a step, and one with the context. A row is 64 halves.
    assert_eq!(model.plan().devices[0].cache_bytes, (2 * (5 + 3) + 32) * 2 * 128);
    let mut session = model.session().unwrap();
    for kept in 0..24 {
        session.clear();
        session.feed(&[&tokens[..kept], &[9; 32][kept..]].concat()).unwrap();
        session.rewind(kept);
        session.feed(&tokens[kept..]).unwrap();
        family.check_last(session.logits().unwrap());
        session.feed(&[9; 8][..kept % 8]).unwrap();
        session.rewind(24);
        family.check_last(session.logits().unwrap());
    }
}

#[test]
fn a_setting_that_changes_the_arithmetic_is_never_ignored() {
    let refusal = |source: Source| {
        let error = ModelFile::open(source).err().unwrap();
        assert!(matches!(error, Error::Unsupported { .. }), "{error}");
        error
    };
    for (name, key, value, named) in [
        ("gemma3", "final_logit_softcapping", json!(30.0), "final_logit_softcapping"),
        ("olmoe", "clip_qkv", json!(8.0), "clamp_kqv"),
        ("qwen2", "use_sliding_window", json!(true), "sliding_window"),
        ("llama", "hidden_act", json!("relu"), "relu"),
        ("llama", "rope_scaling", json!({"rope_type": "novel", "factor": 2.0}), "novel"),
        ("llama", "rope_scaling", json!({"llama_4_scaling_beta": 0.1}), "temperature_scale"),
        ("llama", "num_key_value_heads", json!([1, 2]), "differing by layer"),
        ("llama", "logits_scaling", json!(2.0), "logit_scale"),
    ] {
        let family = Family::named(name);
        let mut config = family.configs[0].clone();
        config[key] = value;
        family.configure(&config);
        assert_mentions(refusal(family.folder.path().into()), &[named, "config.json"]);
    }
    let capped = Tiny::usual().gguf().with("llama.attn_logit_softcapping", Value::F32(50.0));
    assert_mentions(refusal(Source::memory(capped.bytes())), &["llama.attn_logit_softcapping = 50"]);
}

#[test]
fn settings_and_tensors_without_effect_are_no_reason_to_refuse() {
    let tiny = Tiny::usual();
    let mut with_vision = tiny.gguf();
    for name in ["v.blk.0.attn_q.weight", "mm.projection.weight"] {
        with_vision.tensors.push(Tensor { name: name.into(), type_id: 0, shape: vec![8], bytes: vec![0; 32] });
    }
    let mut mistral3 = tiny.gguf().with("general.architecture", "mistral3");
    mistral3.settings.iter_mut().for_each(|(key, _)| *key = key.replace("llama.", "mistral3."));
    let by_layer = tiny.gguf().with("llama.attention.head_count_kv", Value::List(vec![Value::U32(2); 3]));
    // The converter writes this, and llama.cpp reads it for no architecture of ours.
    let unread = tiny.gguf().with("llama.rope.scaling.yarn_attn_factor", Value::F32(0.88));
    for gguf in [with_vision, mistral3, by_layer, unread] {
        let model = Model::load(Source::memory(gguf.bytes()), &on_cpu()).unwrap();
        assert_close(&logits(&model, &tokens(5)), &tiny.logits(&tokens(5)));
    }

    let family = Family::named("llama");
    let stale = json!({"weight_map": {"lm_head.weight": "model-00002-of-00002.safetensors"}});
    std::fs::write(family.folder.path().join("model.safetensors.index.json"), stale.to_string()).unwrap();
    family.check(&family.load(&on_cpu()));
}

#[test]
fn the_text_model_of_a_mistral3_folder_is_mistral() {
    let family = Family::named("mistral");
    family.configure(&json!({"model_type": "mistral3", "text_config": family.configs[1], "vision_config": {}}));
    family.check(&family.load(&on_cpu()));
}

#[test]
fn a_gguf_may_fuse_queries_keys_and_values() {
    let (tiny, tokens) = (Tiny::usual(), tokens(5));
    let mut gguf = tiny.gguf();
    let [q, k, v] = ["q", "k", "v"].map(|it| gguf.tensor(&format!("blk.1.attn_{it}.weight")).clone());
    let fused = gguf.tensor(&q.name);
    (fused.name, fused.bytes) = ("blk.1.attn_qkv.weight".into(), [&q.bytes[..], &k.bytes, &v.bytes].concat());
    fused.shape[1] += k.shape[1] + v.shape[1];
    let model = Model::load(Source::memory(gguf.without(&k.name).without(&v.name).bytes()), &on_cpu()).unwrap();
    assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
}

#[test]
fn a_cancelled_recomputation_loses_no_tokens() {
    let canceller = Arc::new(OnceLock::<Canceller>::new());
    let heard = canceller.clone();
    let cancel_at_the_tenth = move |count| heard.get().filter(|_| count == 10).map_or((), Canceller::cancel);
    let mut options = options(&[Altered::card(64 << 20, |it| it.on_submit = Some(Arc::new(cancel_at_the_tenth)))]);
    options.batch = Some(4);
    let family = Family::named("gemma3");
    let mut session = family.load(&options).session().unwrap();
    canceller.set(session.canceller()).unwrap();
    session.feed(&[Family::tokens(), vec![9; 8]].concat()).unwrap();
    session.rewind(24);
    assert!(matches!(session.logits(), Err(Error::Cancelled)));
    family.check_last(session.logits().unwrap());
}
