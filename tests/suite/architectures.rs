//! Each architecture against `transformers`.

use std::{
    io::Cursor,
    ops::ControlFlow,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use vkinfer::{
    Canceller, Error, HostCompute, LoadMode, Model, ModelFile, OnProgress, Source, SplitMode, backend::cpu::CpuBackend,
    internal,
};

use crate::support::{
    assert_close,
    devices::{Altered, Gpus, cards},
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
fn every_architecture_runs_in_a_split_of_either_kind_with_its_experts_in_ram() {
    for mut family in Family::all().filter(Family::has_gguf) {
        let bytes = family.convert().bytes();
        for (split, compute, batch, gpu_layers) in [
            (SplitMode::Layer, HostCompute::Cpu, 1, None),
            (SplitMode::Layer, HostCompute::Gpu, 10, Some(0)),
            (SplitMode::Tensor, HostCompute::Gpu, 7, None),
        ] {
            let mut options = options(&cards(&[64 << 20; 3]));
            (options.tensor_split, options.split_mode, options.batch) = (Some(vec![3.0, 2.0, 1.0]), split, Some(batch));
            (options.host_expert_layers, options.expert_cache) = (usize::MAX, Some(200_000));
            (options.host_compute, options.gpu_layers) = (compute, gpu_layers);
            let model = family.load_from(Source::memory(bytes.clone()), &options);
            internal::verify(&model, Source::memory(bytes.clone())).unwrap();
            family.check(&model);
        }
    }
}

#[test]
fn every_architecture_survives_a_rewind_on_the_vector_kernels() {
    let (tokens, mut options) = (Family::tokens(), options(&[Arc::new(CpuBackend::new())]));
    options.batch = Some(20);
    // Rounding the inputs of its quantised weights would hide a fault.
    for family in Family::all().filter(|family| family.name != "gpt-oss mxfp4") {
        let mut session = family.load(&options).session().unwrap();
        session.feed(&[&tokens[..22], &[9; 5]].concat()).unwrap();
        session.rewind(22);
        tokens[22..].chunks(1).for_each(|token| session.feed(token).unwrap());
        family.check_last(session.logits().unwrap());
    }
}

#[test]
fn weights_that_are_computed_at_load_can_come_from_a_stream() {
    for mut family in ["qwen4exp", "gpt-oss"].map(Family::named) {
        let source = Source::stream(Cursor::new(family.convert().bytes()));
        family.check(&family.load_from(source, &options(&cards(&[64 << 20; 2]))));
    }
}

#[test]
fn caches_take_only_what_each_kind_of_layer_needs() {
    let cache_bytes = |name: &str, context: usize| {
        let (family, mut options) = (Family::named(name), on_cpu());
        (options.context, options.batch) = (Some(context), Some(4));
        ModelFile::open(family.folder.path()).unwrap().plan(&options).unwrap().devices[0].cache_bytes
    };
    // Halves a position: one attention layer's keys and values; two latents; one of two global layers' caches.
    for (name, halves) in [("qwen35", 2 * 64), ("nemotron_h", 2 * 32), ("deepseek v3", 2 * 40), ("gemma4 e", 2 * 64)] {
        assert_eq!(cache_bytes(name, 4096) - cache_bytes(name, 384), (4096 - 384) * 2 * halves, "{name}");
    }
}

#[test]
fn layers_that_share_a_cache_stay_on_one_device() {
    let family = Family::named("gemma4 e");
    let model = family.load(&options(&cards(&[64 << 20; 2])));
    assert_eq!(Vec::from_iter(model.plan().devices.iter().map(|device| device.layers.clone())), [0..1, 1..5]);
    family.check(&model);
}

#[test]
fn the_ngram_table_stays_in_its_file_in_every_load_mode() {
    let mut family = Family::named("qwen4exp");
    let mut gguf = family.convert();
    // Rows that no hash reaches, and more of them than the device or the budget could hold.
    let table = gguf.tensor("per_layer_token_embd.weight");
    table.bytes.resize(table.bytes.len() << 11, 0);
    table.shape[1] <<= 11;
    assert!(table.bytes.len() >= 16 << 20);
    let path = family.folder.path().join("table.gguf");
    std::fs::write(&path, gguf.bytes()).unwrap();
    for mode in [LoadMode::Auto, LoadMode::Stream, LoadMode::Direct] {
        let most_read = Arc::new(AtomicUsize::new(0));
        let heard = most_read.clone();
        let mut options = options(&cards(&[8 << 20]));
        (options.mode, options.host_budget) = (mode, Some(0));
        options.progress = Some(OnProgress::new(move |progress| {
            heard.fetch_max(progress.total, Relaxed);
            ControlFlow::Continue(())
        }));
        let model = family.load_from(path.as_path().into(), &options);
        assert_eq!(model.plan().host_bytes, 0);
        assert!((1..4 << 20).contains(&most_read.load(Relaxed)));
        family.check(&model);
    }
}

#[test]
fn a_prediction_block_is_left_out() {
    let mut family = Family::named("qwen35");
    let mut gguf = family.convert().with("qwen35.block_count", Value::U32(3));
    let last = Vec::from_iter(gguf.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.1.")).cloned());
    gguf.tensors.push(Tensor { name: "blk.2.nextn.eh_proj.weight".into(), ..last[0].clone() });
    gguf.tensors.extend(last.into_iter().map(|it| Tensor { name: it.name.replace("blk.1", "blk.2"), ..it }));
    let source = Source::memory(gguf.with("qwen35.nextn_predict_layers", Value::U32(1)).bytes());
    family.check(&family.load_from(source, &on_cpu()));
}

/// As NVFP4 files have them. Each matrix here is divided by its scale, a power of two, so nothing else changes.
#[test]
fn a_matrix_may_have_a_scale_and_so_may_each_expert() {
    for mut family in ["qwen35moe", "nemotron_h_moe"].map(Family::named) {
        let mut gguf = family.convert();
        let mut scales = Vec::new();
        let is_scaled =
            |name: &str| ["attn_", "ffn_", "ssm_in", "ssm_out", "ssm_beta"].iter().any(|it| name.contains(it));
        for tensor in
            gguf.tensors.iter_mut().filter(|it| is_scaled(&it.name) && it.shape.len() > 1 && !it.name.contains("inp"))
        {
            let count = tensor.shape.get(2).map_or(1, |&count| count);
            let factors = Vec::from_iter((0..count).map(|expert| (2 << ((expert + scales.len() / 2) % 3)) as f32));
            let mut numbers: Vec<f32> = bytemuck::pod_collect_to_vec(&tensor.bytes);
            let each = numbers.len() / count;
            numbers.iter_mut().enumerate().for_each(|(at, number)| *number /= factors[at / each]);
            tensor.bytes = bytemuck::pod_collect_to_vec(&numbers);
            for kind in ["scale", "input_scale"] {
                let (name, bytes) = (tensor.name.replace("weight", kind), bytemuck::pod_collect_to_vec(&factors));
                scales.push(Tensor { name, type_id: 0, shape: vec![count as _], bytes });
            }
        }
        gguf.tensors.extend(scales);
        let mut options = options(&cards(&[64 << 20; 2]));
        options.split_mode = SplitMode::Tensor;
        family.check(&family.load_from(Source::memory(gguf.bytes()), &options));
    }
}

#[test]
fn a_gguf_from_before_the_latent_cache_runs_with_it() {
    let mut family = Family::named("deepseek v2");
    let mut gguf = family.convert();
    // Each of 4 heads has 16 rows for its key, which newer files transpose, and then 16 for its value.
    for layer in 0..2 {
        let [keys, values] = ["k", "v"].map(|it| gguf.tensor(&format!("blk.{layer}.attn_{it}_b.weight")).clone());
        let mut bytes = Vec::new();
        for (keys, values) in keys.bytes.chunks(4 * 16 * 32).zip(values.bytes.chunks(4 * 16 * 32)) {
            (0..16 * 32).for_each(|at| bytes.extend(&keys[4 * (at % 32 * 16 + at / 32)..][..4]));
            bytes.extend(values);
        }
        gguf = gguf.without(&keys.name).without(&values.name);
        gguf.tensors.push(Tensor {
            name: format!("blk.{layer}.attn_kv_b.weight"),
            type_id: 0,
            shape: vec![32, 128],
            bytes,
        });
    }
    for (key, size) in [("key_length", 24), ("value_length", 16), ("head_count_kv", 4)] {
        let key = format!("deepseek2.attention.{key}");
        gguf = gguf.without(&format!("{key}_mla")).with(&key, Value::U32(size));
    }
    family.check(&family.load_from(Source::memory(gguf.bytes()), &on_cpu()));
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
