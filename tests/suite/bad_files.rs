//! Files that are not what they should be.

use std::{fs, io::Cursor};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use vkinfer::{DType, Model, ModelFile, Source, Tokenizer, internal::Inspection};

use crate::support::{
    assert_mentions,
    gguf::{Gguf, Value},
    on_cpu,
    tiny::Tiny,
};

#[track_caller]
fn assert_refused(bytes: Vec<u8>, expected: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("it.gguf"), bytes).unwrap();
    let error = ModelFile::open(folder.path().join("it.gguf")).and_then(|file| file.tokenizer().map(drop)).unwrap_err();
    assert_mentions(error, &[&["it.gguf"], expected].concat());
}

#[test]
fn what_is_not_a_current_gguf_is_named() {
    let cases: [(&[u8], &str); 8] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"tjgg\x03\0\0\0", "GGML"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\0\0", "over the limit"),
        (b"just some text", "not a GGUF"),
    ];
    cases.into_iter().for_each(|(bytes, expected)| assert_refused(bytes.into(), &[expected]));
}

#[test]
fn each_limit_is_applied_before_anything_is_allocated() {
    let number = |number: u64| number.to_le_bytes().to_vec();
    let header = |tensors, settings| [b"GGUF\x03\0\0\0".to_vec(), number(tensors), number(settings)].concat();
    let list_setting = [header(0, 1), number(1), b"k\x09\0\0\0".to_vec()].concat();
    let nested = [b"\x09\0\0\0".to_vec(), number(1)].concat().repeat(100);
    let cases = [
        (header(1 << 40, 0), "tensors, over the limit"),
        (header(0, 1 << 40), "settings, over the limit"),
        ([header(0, 1), number(1 << 40)].concat(), "bytes of text, over the limit"),
        ([list_setting.clone(), vec![0; 4], number(1 << 40)].concat(), "list entries, over the limit"),
        ([list_setting, nested].concat(), "nest over"),
        ([header(1, 0), number(0), vec![255; 4]].concat(), "dimensions"),
    ];
    cases.into_iter().for_each(|(bytes, expected)| assert_refused(bytes, &[expected]));
}

#[test]
fn a_download_that_was_cut_anywhere_says_so() {
    let bytes = Tiny::usual().gguf().bytes();
    for len in [2, 7, 20, 100, 3000, 8000, 100_000, bytes.len() - 1] {
        assert_refused(bytes[..len].into(), &["cut short", &format!("found {len};")]);
        let error = Model::load(Source::stream(Cursor::new(bytes[..len].to_vec())), &on_cpu()).unwrap_err();
        assert_mentions(error, &["cut short", &format!("found {len};")]);
    }
    for len in 1..8000 {
        let error = ModelFile::open(Source::memory(bytes[..len].to_vec())).err().unwrap();
        assert_mentions(error, &["cut short", &format!("found {len};")]);
    }
    assert_refused(bytes[..100_000].into(), &[&format!("expected at least {} bytes", bytes.len())]);
}

#[test]
fn nothing_that_would_change_the_arithmetic_is_ignored() {
    let gguf = || Tiny::usual().gguf();
    let edited = |edit: fn(&mut Gguf)| {
        let mut gguf = gguf();
        edit(&mut gguf);
        gguf
    };
    let cases: [(Gguf, &[&str]); 16] = [
        (edited(|it| it.tensor("blk.0.ffn_up.weight").shape[1] += 256), &["blk.0.ffn_up.weight", "overlap"]),
        (gguf().with("general.architecture", "mamba"), &["\"mamba\" is not supported", "llama"]),
        (gguf().with("general.architecture", "clip"), &["vision projector"]),
        (gguf().with("general.type", "adapter"), &["LoRA"]),
        (gguf().with("prism.hadamard.version", Value::U32(1)), &["prism.hadamard", "not supported"]),
        (gguf().with("llama.attention.clamp_kqv", Value::F32(8.0)), &["llama.attention.clamp_kqv = 8"]),
        (gguf().with("llama.rope.scaling.type", "exotic"), &["rope.scaling.type", "exotic"]),
        (gguf().with("llama.attention.head_count", Value::U32(0)), &["head_count is 0"]),
        (gguf().with("llama.block_count", "three"), &["block_count should be a whole number"]),
        (gguf().without("llama.embedding_length"), &["embedding_length is missing"]),
        (gguf().without("blk.1.attn_k.weight"), &["\"blk.1.attn_k.weight\" is missing"]),
        (gguf().with("tokenizer.ggml.pre", "novel"), &["pre-tokenizer \"novel\"", "own pre-tokenizer"]),
        (
            edited(|it| it.tensor("blk.0.ffn_up.weight").shape.reverse()),
            &["blk.0.ffn_up.weight", "[512, 256]", "[256, 512]"],
        ),
        (edited(|it| it.tensor("blk.0.ffn_up.weight").type_id = 15), &["blk.0.ffn_up.weight", "Q8_K"]),
        (
            edited(|it| it.tensor("rope_freqs.weight").name = "blk.0.attn_sinks.weight".into()),
            &["blk.0.attn_sinks.weight", "no place"],
        ),
        (
            edited(|it| it.tensor("blk.0.ffn_up.weight").shape = vec![1 << 40, 1 << 40]),
            &["blk.0.ffn_up.weight", "damaged"],
        ),
    ];
    cases.into_iter().for_each(|(gguf, expected)| assert_refused(gguf.bytes(), expected));
}

#[test]
fn a_folder_says_what_it_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let (path, refusal) = (|name| folder.path().join(name), || ModelFile::open(folder.path()).err().unwrap());
    assert_mentions(refusal(), &["no .gguf or .safetensors"]);
    ["a.gguf", "b.gguf"].into_iter().for_each(|name| fs::write(path(name), "").unwrap());
    assert_mentions(refusal(), &["several models", "a.gguf, b.gguf"]);

    Tiny::new(&[DType::F16], false).write_folder(folder.path());
    assert_mentions(ModelFile::open(folder.path()).unwrap().tokenizer().unwrap_err(), &["tokenizer.json", "missing"]);
    fs::copy(path("model-1.safetensors"), path("tuned.safetensors")).unwrap();
    ModelFile::open(path("model-1.safetensors")).unwrap();
    assert_mentions(ModelFile::open(path("tuned.safetensors")).unwrap_err(), &["tuned.safetensors", "its own"]);
    fs::write(path("tokenizer.json"), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_mentions(Tokenizer::open(&folder).unwrap_err(), &["tokenizer.json", "git lfs pull"]);
    fs::File::options().write(true).open(path("model-1.safetensors")).unwrap().set_len(9000).unwrap();
    assert_mentions(refusal(), &["model-1.safetensors", "cut short"]);
    fs::write(path("model-1.safetensors"), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_mentions(refusal(), &["model-1.safetensors", "git lfs pull"]);
    fs::remove_file(path("model-1.safetensors")).unwrap();
    assert_mentions(refusal(), &["model-1.safetensors", "missing"]);
    fs::write(path("model-1.safetensors"), "").unwrap();
    assert_mentions(refusal(), &["model-1.safetensors", "empty"]);
    fs::write(path("config.json"), "<!doctype html>").unwrap();
    assert_mentions(refusal(), &["config.json", "web page"]);
    fs::write(path("config.json"), "{").unwrap();
    assert_mentions(refusal(), &["config.json", "line 1"]);
    fs::rename(path("config.json"), path("adapter_config.json")).unwrap();
    assert_mentions(refusal(), &["LoRA", "merge it"]);
}

#[test]
fn a_damaged_header_is_an_error_or_a_model_and_never_a_panic() {
    let clean = Tiny::usual().gguf().bytes();
    let config =
        ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let places = prop_oneof![0..500usize, 0..8000usize];
    proptest!(config, |(edits in vec((places, prop_oneof![Just(0u8), Just(255), any::<u8>()]), 1..4))| {
        let mut bytes = clean.clone();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let file = ModelFile::open(Source::memory(bytes.clone())).and_then(|file| file.tokenizer().map(drop).map(|()| file));
        prop_assert_eq!(Inspection::read(Source::memory(bytes), None).is_ok_and(|it| it.problem.is_none()), file.is_ok());
        let outcome = file.and_then(|file| file.plan(&on_cpu()));
        prop_assert!(outcome.map_or_else(|error| error.to_string().contains("the model"), |plan| plan.context == 64));
    });
}
