//! The default model against `transformers`. The first run downloads it.

use std::{fs, path::PathBuf, sync::Arc};

use serde::Deserialize;
use serde_json::Value as Json;
use vkinfer::{GenerateOptions, Message, Model, ModelFile, Sampling, Source, backend::cpu::CpuBackend, hub::Hub};

use crate::support::{devices::Gpus, gguf::Value, logits, options, tiny::Tiny};

#[derive(Deserialize)]
struct Reference {
    texts: Vec<(String, Vec<u32>)>,
    question: String,
    prompt: Vec<u32>,
    logits: Vec<Vec<(usize, f32)>>,
    reply: String,
}

fn reference() -> Reference {
    serde_json::from_str(include_str!("../data/default_model.json")).unwrap()
}

fn folder() -> PathBuf {
    Hub::default().fetch("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap()
}

#[test]
fn its_logits_and_its_reply_match_on_the_cpu_and_on_two_devices() {
    let (gpus, reference) = (Gpus::open(2), reference());
    for options in [options(&[Arc::new(CpuBackend::new())]), options(&gpus)] {
        let model = Model::load(folder(), &options).unwrap();
        let found = logits(&model, &reference.prompt);
        assert_eq!(found.len(), reference.logits.len() * 49152);
        for (row, expected) in found.chunks(49152).zip(&reference.logits) {
            for &(token, logit) in expected {
                assert!((row[token] - logit).abs() < 0.05, "token {token}: {} for {logit}", row[token]);
            }
        }
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.sampling) = (Some(12), Sampling::greedy());
        let reply: Result<String, _> =
            model.session().unwrap().generate(&reference.prompt, &options).unwrap().collect();
        assert_eq!(reply.unwrap(), reference.reply);
    }
}

/// The default model's tokenizer, as a GGUF holds it.
fn as_gguf() -> Source {
    let json = |name| serde_json::from_slice::<Json>(&fs::read(folder().join(name)).unwrap()).unwrap();
    let (tokenizer, settings) = (json("tokenizer.json"), json("tokenizer_config.json"));
    let mut tokens = Vec::from_iter(tokenizer["model"]["vocab"].as_object().unwrap());
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let controls = tokenizer["added_tokens"].as_array().unwrap().len();
    let merges = tokenizer["model"]["merges"].as_array().unwrap().iter().map(|merge| merge.as_str().unwrap().into());
    let gguf = Tiny::usual()
        .gguf()
        .with("tokenizer.ggml.pre", "smollm")
        .with("tokenizer.ggml.tokens", Value::List(tokens.iter().map(|(token, _)| token.as_str().into()).collect()))
        .with(
            "tokenizer.ggml.token_type",
            Value::List((0..tokens.len()).map(|id| Value::U32(if id < controls { 3 } else { 1 })).collect()),
        )
        .with("tokenizer.ggml.merges", Value::List(merges.collect()))
        .with("tokenizer.chat_template", settings["chat_template"].as_str().unwrap());
    Source::memory(gguf.bytes())
}

#[test]
fn its_tokenizer_and_template_match_from_the_folder_and_from_a_gguf() {
    let reference = reference();
    for source in [folder().into(), as_gguf()] {
        let file = ModelFile::open(source).unwrap();
        let tokenizer = file.tokenizer().unwrap();
        assert_eq!(tokenizer.encode_chat(&[Message::user(&reference.question)]).unwrap(), reference.prompt);
        for (text, ids) in &reference.texts {
            assert_eq!(tokenizer.encode_prompt(text).unwrap(), *ids, "{text}");
            assert_eq!(tokenizer.decode(&tokenizer.encode(text).unwrap()), *text);
        }
    }
}
