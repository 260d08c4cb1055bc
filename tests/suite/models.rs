//! Whole models against the textbook formulas.

use vkinfer::{DType, Model, Rung, Source, backend::CacheType};

use crate::support::{
    assert_close, assert_mentions, assert_within,
    devices::{Altered, Gpus, Imports},
    gguf::Value,
    logits, on_cpu, options,
    tiny::{Tiny, VOCABULARY},
    tokens,
};

fn load(tiny: &Tiny, options: &vkinfer::LoadOptions) -> Model {
    Model::load(Source::memory(tiny.gguf().bytes()), options).unwrap()
}

#[test]
fn the_cpu_follows_the_formulas() {
    // The model has 23 matrices.
    for tiny in DType::ALL.chunks(23).map(|dtypes| Tiny::new(dtypes, false)).chain([Tiny::usual()]) {
        assert_close(&logits(&load(&tiny, &on_cpu()), &tokens(40)), &tiny.logits(&tokens(40)));
    }
}

#[test]
fn one_two_and_three_devices_agree_with_and_without_imports() {
    let (tiny, tokens) = (Tiny::usual(), tokens(21));
    let expected = tiny.logits(&tokens);
    for count in 1..=3 {
        let gpus = Gpus::open(count);
        for (imports, rung) in [(Imports::Anything, Rung::InPlace), (Imports::Nothing, Rung::Staged)] {
            let mut options = options(&gpus.altered(|_, it| it.imports = imports));
            // Two batches for the prompt kernels, and one token for the decode kernels.
            options.batch = Some(10);
            let model = load(&tiny, &options);
            assert_eq!(Vec::from_iter(model.plan().devices.iter().map(|it| it.rung)), vec![rung; count]);
            assert_close(&logits(&model, &tokens), &expected);
        }
    }
}

#[test]
fn formats_mix_freely_in_a_file() {
    let dtypes = [DType::Q4_K, DType::F16, DType::Q6_K, DType::Q5_0, DType::IQ3_S, DType::BF16, DType::Q4_0];
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::new(&dtypes, false), tokens(11));
    let mut options = options(&gpus);
    options.batch = Some(10);
    assert_close(&logits(&load(&tiny, &options), &tokens), &tiny.logits(&tokens));
}

#[test]
fn tensors_beyond_the_binding_and_allocation_limits_are_cut() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(21));
    let small = gpus.altered(|_, it| (it.capabilities.max_binding, it.capabilities.max_buffer) = (40 << 10, 7 << 20));
    for gpu_layers in [0, 3] {
        let mut options = options(&small);
        (options.batch, options.gpu_layers) = (Some(10), Some(gpu_layers));
        assert_close(&logits(&load(&tiny, &options), &tokens), &tiny.logits(&tokens));
    }
}

#[test]
fn a_byte_cache_is_smaller_and_nearly_as_exact() {
    let (gpus, tiny, tokens) = (Gpus::open(1), Tiny::usual(), tokens(21));
    for mut options in [on_cpu(), options(&gpus)] {
        (options.cache_type, options.batch) = (CacheType::Q8_0, Some(10));
        let model = load(&tiny, &options);
        // Layers, keys and values, positions, and 128 bytes with 4 scales.
        assert_eq!(model.plan().devices[0].cache_bytes, 3 * 2 * 64 * (128 + 16));
        assert_within(&logits(&model, &tokens), &tiny.logits(&tokens), 2e-2);
    }
}

#[test]
fn a_nibble_cache_is_rounded_as_q4_0_is() {
    let gpus = Gpus::open(1);
    let tiny = Tiny::usual();
    let tokens = tokens(21);
    let expected = tiny.logits_with_cache(&tokens, |row| {
        for block in row.chunks_mut(32) {
            let scale = block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
            block.iter_mut().for_each(|number| *number = (*number / scale).round().min(7.0) * scale);
        }
    });
    for mut options in [on_cpu(), options(&gpus)] {
        options.cache_type = CacheType::Q4_0;
        options.batch = Some(10);
        let model = load(&tiny, &options);
        assert_eq!(model.plan().devices[0].cache_bytes, 3 * 2 * 64 * (64 + 16));
        assert_within(&logits(&model, &tokens), &expected, 5e-3);
    }
}

#[test]
fn a_backend_that_does_not_know_a_cache_type_is_not_given_it() {
    let backend = [Altered::card(64 << 20, |_| {})];
    let mut options = options(&backend);
    options.cache_type = CacheType::Q4_0;
    let error = Model::load(Source::memory(Tiny::usual().gguf().bytes()), &options).unwrap_err();
    assert_mentions(error, &["CPU has no Q4_0 cache", "cache type"]);
    assert!(backend[0].programs.lock().unwrap().is_empty());
}

#[test]
fn a_prompts_last_feed_forward_network_runs_for_one_row() {
    let backend = [Altered::card(64 << 20, |_| {})];
    let tiny = Tiny::usual();
    let mut session = load(&tiny, &options(&backend)).session().unwrap();
    session.feed(&tokens(10)).unwrap();
    // Three layers have seven products each.
    assert_eq!(*backend[0].programs.lock().unwrap(), [(10, 18), (1, 3)]);
    assert_close(session.logits().unwrap(), &tiny.logits(&tokens(10))[9 * VOCABULARY..]);
}

#[test]
fn a_safetensors_folder_gives_the_same_logits() {
    let (gpus, tokens) = (Gpus::open(2), tokens(21));
    for tiny in [Tiny::new(&[DType::BF16], true), Tiny::new(&[DType::F16, DType::F32], false)] {
        let folder = tempfile::tempdir().unwrap();
        tiny.write_folder(folder.path());
        let mut on_gpus = options(&gpus);
        on_gpus.gpu_layers = Some(2);
        for options in [on_cpu(), on_gpus] {
            assert_close(&logits(&Model::load(folder.path(), &options).unwrap(), &tokens), &tiny.logits(&tokens));
        }
    }
}

#[test]
fn the_layout_of_a_gguf_changes_nothing() {
    let (clean, tokens) = (Tiny::usual().gguf(), tokens(5));
    let run = |bytes| logits(&Model::load(Source::memory(bytes), &on_cpu()).unwrap(), &tokens);
    let expected = run(clean.bytes());
    let mut odd =
        clean.clone().with("llama.block_count", Value::U64(3)).with("llama.attention.head_count", Value::U16(8));
    (odd.version, odd.alignment) = (2, 1);
    odd.tensors.reverse();
    assert_eq!(run([odd.bytes(), b"more".into()].concat()), expected);
    odd.alignment = 4096;
    assert_eq!(run(odd.without("llama.context_length").bytes()), expected);
}
