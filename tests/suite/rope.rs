//! RoPE settings as real files and callers give them, against `transformers`.

use serde_json::{Value as Json, json};
use vkinfer::{ModelFile, RopeOptions, RopeScaling, Source};

use crate::{
    command_line::Desk,
    support::{assert_close, assert_mentions, families::Family, gguf::Value, logits, on_cpu, tiny::Tiny, tokens},
};

/// A family whose reference logits have this kind of scaling, with its settings for that taken out.
fn without_scaling(kind: &str) -> (Family, Json) {
    let scaling = |family: &Family| {
        family.configs.iter().map(|it| it["rope_parameters"].clone()).find(|it| it["rope_type"] == kind)
    };
    let family = Family::all().find(|family| scaling(family).is_some()).unwrap();
    let taken = scaling(&family).unwrap();
    let mut config = family.configs.iter().find(|it| it["rope_parameters"] == taken).unwrap().clone();
    config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 77.0});
    family.configure(&config);
    (family, taken)
}

#[test]
fn options_give_what_the_same_settings_in_the_file_do() {
    let (family, settings) = without_scaling("yarn");
    let mut rope = RopeOptions::default();
    rope.scaling = Some(RopeScaling::Yarn);
    rope.base = settings["rope_theta"].as_f64();
    rope.factor = settings["factor"].as_f64();
    rope.original_context = settings["original_max_position_embeddings"].as_u64().map(|it| it as usize);
    rope.beta_fast = settings["beta_fast"].as_f64();
    rope.beta_slow = settings["beta_slow"].as_f64();
    family.check(&ModelFile::open_with_rope(family.folder.path(), &rope).unwrap().load(&on_cpu()).unwrap());
    rope.base = Some(f64::NAN);
    assert_mentions(ModelFile::open_with_rope(family.folder.path(), &rope).unwrap_err(), &["frequency base"]);
}

#[test]
fn each_flag_gives_what_its_setting_in_the_file_does() {
    let desk = Desk::new();
    let logits = |settings: &[(&str, Value)], flags: &str| {
        let gguf = settings
            .iter()
            .fold(Tiny::usual().gguf(), |it, (key, value)| it.with(&format!("llama.rope.{key}"), value.clone()));
        desk.write("m.gguf", gguf.bytes());
        desk.run(format!("logits -m m.gguf --tokens 5,6,7,8 --out out.npy --backend cpu -c 8 {flags}").trim_end(), 0);
        std::fs::read(desk.0.path().join("out.npy")).unwrap()
    };
    let plain = logits(&[], "");
    let factor = ("scaling.factor", Value::F32(4.0));
    let yarn = [
        ("scaling.type", "yarn".into()),
        factor.clone(),
        ("scaling.original_context_length", Value::U32(64)),
        ("scaling.yarn_beta_fast", Value::F32(8.0)),
        ("scaling.yarn_beta_slow", Value::F32(2.0)),
    ];
    for (flags, settings) in [
        ("--rope-freq-base 1000", &[("freq_base", Value::F32(1000.0))][..]),
        ("--rope-scale 4", std::slice::from_ref(&factor)),
        ("--rope-freq-scale 0.25", std::slice::from_ref(&factor)),
        ("--yarn-attn-factor 2", &[("scaling.attn_factor", Value::F32(2.0))]),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64 --yarn-beta-fast 8 --yarn-beta-slow 2", &yarn),
    ] {
        let found = logits(&[], flags);
        assert!(found == logits(settings, "") && found != plain, "{flags}");
    }
    assert!(logits(&yarn, "--rope-scaling none --rope-freq-base 0 --yarn-beta-fast -1") == plain);
    assert_eq!(desk.json("plan -m tiny.gguf --backend cpu -c 8 --rope-scale 4")["trained_context"], 4 * 8192);
}

#[test]
fn a_stale_theta_and_dynamic_scaling_change_nothing() {
    let family = Family::named("qwen3");
    let mut config = family.configs.iter().find(|it| it["rope_parameters"].is_object()).unwrap().clone();
    config["rope_theta"] = json!(3.0);
    family.configure(&config);
    family.check(&family.load(&on_cpu()));

    let tiny = Tiny::usual();
    let dynamic =
        tiny.gguf().with("llama.rope.scaling.type", "dynamic").with("llama.rope.scaling.factor", Value::F32(4.0));
    let model = vkinfer::Model::load(Source::memory(dynamic.bytes()), &on_cpu()).unwrap();
    assert_close(&logits(&model, &tokens(5)), &tiny.logits(&tokens(5)));
}
