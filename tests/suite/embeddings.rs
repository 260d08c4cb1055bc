//! Embeddings, against the formulas in f64.

use std::fs;

use vkinfer::{DType, EngineOptions, Event, GenerateOptions, LoadOptions, Model, Request, Source, SplitMode};

use crate::support::{assert_within, devices::Gpus, gguf::Value, on_cpu, options, tiny::Tiny, tokens};

pub fn unit_mean(states: &[Vec<f64>]) -> Vec<f32> {
    let sum = Vec::from_iter((0..states[0].len()).map(|column| states.iter().map(|state| state[column]).sum::<f64>()));
    let length = sum.iter().map(|it| it * it).sum::<f64>().sqrt();
    sum.iter().map(|it| (it / length) as f32).collect()
}

/// Each text runs beside a reply that is being generated, and the later ones find the earlier in the cache.
fn embed(source: Source, options: &LoadOptions, texts: &[Vec<u32>]) -> Vec<Vec<f32>> {
    let mut options = options.clone();
    options.context = Some(256);
    options.parallel = 3;
    options.batch = Some(16);
    let mut engine = Model::load(source, &options).unwrap().engine(&EngineOptions::default()).unwrap();
    let mut generate = GenerateOptions::default();
    generate.max_tokens = Some(4);
    let mut reply = Request::new(vec![5], generate);
    reply.tokens_only = true;
    engine.add(reply).unwrap();
    let ids = Vec::from_iter(texts.iter().map(|text| engine.add(Request::embedding(text.clone())).unwrap()));
    let mut vectors = vec![Vec::new(); texts.len()];
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            if let Event::Embedding { request, vector, .. } = event {
                vectors[ids.iter().position(|&id| id == request).unwrap()] = vector;
            }
        }
    }
    vectors
}

#[test]
fn they_are_pooled_as_the_file_says_on_any_split() {
    let tiny = Tiny::new(&[DType::F16], true);
    let states = tiny.hidden_states(&tokens(37));
    let gpus = Gpus::open(2);
    let mut by_tensor = options(&gpus);
    by_tensor.split_mode = SplitMode::Tensor;
    for (options, poolings) in [(on_cpu(), 0..4), (options(&gpus), 1..2), (by_tensor, 3..4)] {
        for pooling in poolings {
            let gguf = tiny.gguf().with("llama.pooling_type", Value::U32(pooling));
            let lengths = [37, 1, 20, 37];
            let found = embed(Source::memory(gguf.bytes()), &options, &lengths.map(|it| tokens(it as u32)));
            for (vector, length) in found.iter().zip(lengths) {
                let pooled = [length - 1..length, 0..length, 0..1, length - 1..length][pooling as usize].clone();
                assert_within(vector, &unit_mean(&states[pooled]), 1e-2);
            }
        }
    }
}

#[test]
fn a_folder_says_how_to_pool_and_a_file_what_ends_a_text() {
    let tiny = Tiny::new(&[DType::F32], true);
    let folder = tempfile::tempdir().unwrap();
    tiny.write_folder(folder.path());
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    fs::write(folder.path().join("1_Pooling/config.json"), r#"{"pooling_mode_mean_tokens": true}"#).unwrap();
    let found = embed(folder.path().into(), &on_cpu(), &[tokens(5)]);
    assert_within(&found[0], &unit_mean(&tiny.hidden_states(&tokens(5))), 1e-2);

    for (adds_end, expected) in [(false, &[0, 2][..]), (true, &[0, 2, 1])] {
        let gguf = Tiny::usual().gguf().with("tokenizer.ggml.add_eos_token", Value::Bool(adds_end));
        let model = Model::load(Source::memory(gguf.bytes()), &on_cpu()).unwrap();
        assert_eq!(model.encode_for_embedding("!").unwrap(), expected);
    }
}
