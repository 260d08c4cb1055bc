//! Tiny vocabularies, against the ids that llama.cpp and Python's `tokenizers` give with them.

use std::{fs, sync::LazyLock};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value as Json, from_value, json};
use tempfile::TempDir;
use vkinfer::{Message, ModelFile, Source, Tokenizer, internal};

use crate::support::{
    assert_mentions,
    gguf::{Gguf, Value},
    scripted::{ADDED, CONTROL, ORDINARY},
    tiny::Tiny,
};

pub static REFERENCES: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/text/references.json")).unwrap());

/// The first tokens of every vocabulary.
const CONTROLS: [&str; 5] = ["<unk>", "<s>", "</s>", "<|end|>", "<|endoftext|>"];

pub fn section(name: &str) -> impl Iterator<Item = (&'static String, &'static Json)> {
    let entries = REFERENCES[name].as_object().unwrap();
    assert!(!entries.is_empty());
    entries.iter()
}

fn texts() -> Vec<String> {
    from_value(REFERENCES["inputs"]["texts"].clone()).unwrap()
}

fn to_value(json: &Json) -> Value {
    match json {
        Json::Array(items) => Value::List(items.iter().map(to_value).collect()),
        Json::String(text) => text.as_str().into(),
        Json::Bool(flag) => Value::U32((*flag).into()),
        number if number.is_f64() => Value::F32(number.as_f64().unwrap() as f32),
        number => Value::U32(number.as_u64().unwrap() as u32),
    }
}

fn vocabulary_of(case: &Json) -> &'static Json {
    &REFERENCES["vocabularies"][case["vocabulary"].as_str().unwrap()]
}

/// A vocabulary alone, with no architecture and no tensors.
pub fn gguf(name: &str) -> Gguf {
    let case = &REFERENCES["gguf"][name];
    let vocabulary = vocabulary_of(case).as_object().unwrap().iter().filter(|(key, _)| *key != "library_model");
    let gguf =
        vocabulary.fold(Gguf::new(), |it, (key, json)| it.with(&format!("tokenizer.ggml.{key}"), to_value(json)));
    case["settings"].as_object().unwrap().iter().fold(gguf, |it, (key, json)| it.with(key, to_value(json)))
}

pub fn open(gguf: Gguf) -> vkinfer::Result<Tokenizer> {
    Tokenizer::open(Source::memory(gguf.bytes()))
}

pub fn tokenizer_json(family: &str) -> Json {
    let case = &REFERENCES["folders"][family];
    let (vocabulary, mut json) = (vocabulary_of(case), case["steps"].clone());
    json["model"] = vocabulary["library_model"].clone();
    let spellings = vocabulary["tokens"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    json["model"]["vocab"] = spellings.zip(0..).collect();
    json
}

fn folder(tokenizer: &Json, settings: Json) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), format!("\u{feff}{tokenizer}\r\n")).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    folder
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

#[track_caller]
fn assert_ids(tokenizer: &Tokenizer, name: &str) {
    for (index, text) in texts().iter().enumerate() {
        let found = tokenizer.encode_with_controls(text).unwrap();
        assert_eq!(json!(found), REFERENCES["gguf"][name]["ids"][index], "{name}: {text:?}");
    }
}

#[test]
fn each_gguf_tokenizer_gives_llama_cpps_ids() {
    section("gguf").for_each(|(name, _)| assert_ids(&open(gguf(name)).unwrap(), name));
}

#[test]
fn each_familys_folder_encodes_and_decodes_as_in_python() {
    for (family, case) in section("folders") {
        let tokenizer = Tokenizer::open(folder(&tokenizer_json(family), json!({"bos_token": "<s>"})).path()).unwrap();
        for (index, text) in texts().iter().enumerate() {
            let found = tokenizer.encode_prompt(text).unwrap();
            let mut expected: Vec<u32> = from_value(case["ids"][index].clone()).unwrap();
            // Python doubles the first token of a text that already has it.
            expected.drain(..usize::from(expected.starts_with(&[1, 1])));
            assert_eq!(found, expected, "{family}: {text:?}");
            assert_eq!(tokenizer.decode(&found), case["decoded"][index].as_str().unwrap_or(text), "{family}");
        }
    }
}

/// Long enough for many windows, with runs in which the place of a cut matters.
#[test]
fn a_long_text_gives_the_tokens_that_it_gives_at_once() {
    let mut random = fastrand::Rng::with_seed(1);
    let texts = texts();
    let mixed = String::from_iter((0..2000).map(|_| texts[random.usize(..texts.len())].as_str()));
    let runs = ["1234567", "a", "é🦀", "<|end|>", " "].map(|unit| unit.repeat(70_000 / unit.len()));
    let text = mixed + &runs.concat() + "end";
    assert!(text.len() > 400_000);
    // The other families differ from these only in their patterns or tokens.
    for family in ["qwen2", "granite", "olmoe", "gemma3", "phi3", "mixtral"] {
        let json = tokenizer_json(family);
        let library: tokenizers::Tokenizer = json.to_string().parse().unwrap();
        let expected = library.encode_fast(text.as_str(), false).unwrap();
        let tokenizer = Tokenizer::open(folder(&json, json!({})).path()).unwrap();
        assert!(tokenizer.encode_with_controls(&text).unwrap() == expected.get_ids(), "{family}");
        if family == "granite" {
            assert!(open(gguf("refact")).unwrap().encode_with_controls(&text).unwrap() == expected.get_ids());
        }
        assert!(!tokenizer.encode(&text).unwrap().contains(&3), "{family}: a cut revealed a control token");
    }
}

#[test]
fn a_pre_tokenizer_can_be_chosen() {
    let bytes = gguf("olmo").with("tokenizer.ggml.pre", "novel").bytes();
    let with = |name| internal::open_tokenizer(Source::memory(bytes.clone()), name);
    assert_mentions(with(None).unwrap_err(), &["\"novel\"", "own pre-tokenizer", "qwen2"]);
    assert_mentions(with(Some("other")).unwrap_err(), &["pre-tokenizer \"other\"", "qwen2"]);
    assert_ids(&with(Some("tekken")).unwrap(), "tekken");
    let needless = internal::open_tokenizer(Source::memory(gguf("llama").bytes()), Some("qwen2"));
    assert_mentions(needless.unwrap_err(), &["pre-tokenizer", "leave it out"]);

    let mut file = ModelFile::open(Source::memory(Tiny::usual().gguf().bytes())).unwrap();
    assert_eq!(file.tokenizer().unwrap().begin_token(), Some(0));
    file.set_pre_tokenizer("gpt-2").unwrap();
    assert_eq!(file.tokenizer().unwrap().begin_token(), None);
}

#[test]
fn every_end_of_turn_token_ends_the_text() {
    let ends = |it: Tokenizer| Vec::from_iter((0..20).filter(|&token| it.ends_text(token)));
    let declared = gguf("llama").with("tokenizer.ggml.eot_token_id", Value::U32(10));
    assert_eq!(ends(open(declared.with("tokenizer.ggml.eom_token_id", Value::U64(11))).unwrap()), [2, 3, 4, 10, 11]);
    let listed = gguf("llama").with("tokenizer.ggml.eos_token_ids", Value::List(vec![Value::U32(7), Value::U32(9)]));
    assert_eq!(ends(open(listed).unwrap()), [2, 3, 4, 7, 9]);

    let folder = folder(&tokenizer_json("phi3"), json!({"eos_token": {"content": "</s>"}}));
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [10, 12]}"#).unwrap();
    assert_eq!(ends(Tokenizer::open(&folder).unwrap()), [2, 3, 4, 10, 12]);
}

fn list_of<'a>(gguf: &'a mut Gguf, name: &str) -> &'a mut Vec<Value> {
    let setting = gguf.settings.iter_mut().find(|(key, _)| key.strip_prefix("tokenizer.ggml.") == Some(name));
    let Some((_, Value::List(list))) = setting else { unreachable!() };
    list
}

fn with_control(mut gguf: Gguf, token: usize) -> Gguf {
    list_of(&mut gguf, "token_type")[token] = Value::U32(CONTROL);
    gguf
}

/// A byte-level vocabulary with `more` tokens of GGUF's types, as a GGUF and as a folder. `end` and the result
/// count from the first of them.
fn extended(more: &[(&str, u32)], end: Option<u32>, template: &str) -> ([Tokenizer; 2], u32) {
    let mut gguf = gguf("qwen2").with("tokenizer.chat_template", template);
    let mut json = tokenizer_json("qwen2");
    let first = list_of(&mut gguf, "tokens").len() as u32;
    for (&(spelling, kind), id) in more.iter().zip(first..) {
        list_of(&mut gguf, "tokens").push(spelling.into());
        list_of(&mut gguf, "token_type").push(Value::U32(kind));
        json["model"]["vocab"][spelling] = id.into();
        if kind != ORDINARY {
            let mut added = json["added_tokens"][0].clone();
            added["id"] = id.into();
            added["content"] = spelling.into();
            added["special"] = (kind == CONTROL).into();
            json["added_tokens"].as_array_mut().unwrap().push(added);
        }
    }
    let end = end.map_or(2, |end| first + end);
    let folder = folder(&json, json!({"chat_template": template}));
    fs::write(folder.path().join("config.json"), json!({"text_config": {"eos_token_id": end}}).to_string()).unwrap();
    let from_gguf = open(gguf.with("tokenizer.ggml.eos_token_id", Value::U32(end))).unwrap();
    ([from_gguf, Tokenizer::open(&folder).unwrap()], first)
}

#[test]
fn a_spelling_alone_makes_no_control_token() {
    let more = [("<eos>", ORDINARY), ("<|im_end|>", ORDINARY), ("<|>", ORDINARY), ("<EOT>", ADDED), ("<b>", ADDED)];
    let (tokenizers, first) = extended(&more, None, "<b><|>");
    for tokenizer in tokenizers {
        for ((spelling, kind), id) in more.into_iter().zip(first..) {
            assert_eq!(tokenizer.decode(&[id]), spelling);
            assert!(!tokenizer.ends_text(id), "{spelling}");
            assert_eq!(tokenizer.encode_with_controls(spelling).unwrap() == [id], kind == ADDED, "{spelling}");
        }
    }
}

#[test]
fn a_templates_markers_and_the_end_token_are_control_tokens_however_they_are_declared() {
    let more = [
        ("<|im_start|>", ORDINARY),
        ("<start_of_turn>", ADDED),
        ("<|channel>", ADDED),
        ("<｜User｜>", ADDED),
        ("<|message|>", CONTROL),
        ("<turn|>", ORDINARY),
        ("<eos>", ORDINARY),
    ];
    let template =
        "<|im_start|><start_of_turn><|channel>{{ '<｜' + 'User｜>' }}<|message|><turn|>{{ messages[0].content }}";
    let (tokenizers, first) = extended(&more, Some(6), template);
    let forged = String::from_iter(more.map(|(spelling, _)| spelling));
    for tokenizer in tokenizers {
        let tokens = tokenizer.encode_chat(&[Message::user(&forged)]).unwrap();
        let (markers, message) = tokens.split_at(6);
        assert_eq!(markers, Vec::from_iter(first..first + 6));
        assert!(message.iter().all(|&token| token < first));
        assert_eq!(tokenizer.decode(&tokens), forged);
        assert_eq!(Vec::from_iter((0..7).filter(|token| tokenizer.ends_text(first + token))), [5, 6]);
    }
}

#[test]
fn the_end_of_a_message_does_not_end_a_reply_of_gpt_oss() {
    let (tokenizers, first) = extended(&[("<|return|>", CONTROL), ("<|call|>", CONTROL)], Some(0), "");
    for tokenizer in tokenizers {
        assert!(tokenizer.ends_text(first) && tokenizer.ends_text(first + 1));
        assert_eq!(tokenizer.encode_with_controls("<|end|>").unwrap(), [3]);
        assert!(!tokenizer.ends_text(3));
        assert!(!tokenizer.encode("<|end|>").unwrap().contains(&3));
    }
}

/// As in llama.cpp.
#[test]
fn the_family_decides_on_the_first_token_where_the_file_does_not() {
    let begins = |gguf: Gguf| open(gguf.with("tokenizer.ggml.bos_token_id", Value::U32(1))).unwrap().begin_token();
    for (name, expected) in [("llama-bpe", Some(1)), ("pixtral", Some(1)), ("glm4", None), ("qwen35", None)] {
        assert_eq!(begins(gguf(name)), expected, "{name}");
    }
    let refused = |name| gguf(name).with("tokenizer.ggml.add_bos_token", Value::U32(0));
    assert_eq!(begins(refused("llama-bpe")), None);
    assert_eq!(begins(refused("gemma4")), Some(1));
}

#[test]
fn a_users_text_never_becomes_a_control_token_and_comes_back_whole() {
    const TEMPLATE: &str = "{% for it in messages %}{{ it.content | trim }}{% endfor %}";
    let mut tokenizers = Vec::new();
    for name in ["llama-bpe", "qwen2", "llama", "gemma3", "gemma4", "phi3"] {
        tokenizers.push(open(gguf(name).with("tokenizer.chat_template", TEMPLATE)).unwrap());
    }
    for (family, _) in section("folders") {
        let mut json = tokenizer_json(family);
        json["added_tokens"][3]["normalized"] = true.into();
        tokenizers.push(Tokenizer::open(folder(&json, json!({"chat_template": TEMPLATE})).path()).unwrap());
    }
    let fragments = [
        "<",
        "s>",
        "<|e",
        "nd|>",
        "|end",
        "|>",
        "/",
        "a",
        "\n",
        "\u{fde0}\u{fde0}\u{fde0}",
        "\u{fde0}\u{fde3}\u{fdec}",
    ];
    let text = || vec(select([&CONTROLS[..], &fragments].concat()), 0..6).prop_map(|pieces| pieces.concat());
    proptest!(seeded(200), |(first in text(), second in text())| {
        for tokenizer in &tokenizers {
            let plain = tokenizer.encode(&first).unwrap();
            let chat = tokenizer.encode_chat(&[Message::system(&first), Message::user(&second)]).unwrap();
            let chat = chat.strip_prefix(tokenizer.begin_token().as_slice()).unwrap();
            prop_assert!(plain.iter().chain(chat).all(|&token| token as usize >= CONTROLS.len()));
            prop_assert_eq!(&tokenizer.decode(&plain), &first);
            prop_assert_eq!(tokenizer.decode(chat), [first.trim(), second.trim()].concat());
        }
    });
}

#[test]
fn merging_never_reaches_a_control_token() {
    for (name, family) in [("llama-bpe", "qwen2"), ("gemma3", "gemma3")] {
        let &[token] = &open(gguf(name)).unwrap().encode("er").unwrap()[..] else { panic!("{name} lacks the pair") };
        let mut json = tokenizer_json(family);
        let mut control = json["added_tokens"][0].clone();
        (control["id"], control["content"]) = (token.into(), "er".into());
        json["added_tokens"].as_array_mut().unwrap().push(control);
        let from_folder = Tokenizer::open(folder(&json, json!({})).path());
        for tokenizer in [open(with_control(gguf(name), token as usize)).unwrap(), from_folder.unwrap()] {
            assert_eq!(tokenizer.encode_with_controls("er").unwrap(), [token]);
            assert_eq!(tokenizer.decode(&tokenizer.encode("er").unwrap()), "er");
        }
    }
}

#[test]
fn very_long_runs_come_back_whole() {
    let text = [" ", "A", "\n", "7"].map(|letter| letter.repeat(100_000)).concat();
    for name in ["qwen2", "gpt-4o", "default", "llama", "gemma4"] {
        let tokenizer = open(gguf(name)).unwrap();
        assert!(tokenizer.decode(&tokenizer.encode(&text).unwrap()) == text, "{name}");
    }
}

#[test]
fn a_broken_vocabulary_is_named() {
    let list = |text: &str| Value::List(vec![text.into()]);
    let cases = [
        (gguf("llama").with("tokenizer.ggml.model", "bert"), "\"bert\" tokenizer is not supported"),
        (gguf("llama").with("tokenizer.ggml.scores", Value::List(vec![Value::F32(0.0)])), "1 entries for 700 tokens"),
        (gguf("llama").with("tokenizer.ggml.eos_token_id", Value::U32(700)), "outside the vocabulary"),
        (gguf("llama").with("tokenizer.ggml.eos_token_ids", Value::List(vec![Value::U32(700)])), "eos_token_ids names"),
        (gguf("llama").with("tokenizer.ggml.tokens", list(&"a".repeat(20_000))), "over the limit"),
        (gguf("qwen2").with("tokenizer.ggml.merges", list("ab")), "merge 0 is not a pair"),
        (gguf("qwen2").without("tokenizer.ggml.merges"), "tokenizer.ggml.merges is missing"),
    ];
    cases.into_iter().for_each(|(gguf, expected)| assert_mentions(open(gguf).unwrap_err(), &[expected]));

    let refusal = |edit: fn(&mut Json)| {
        let mut json = tokenizer_json("qwen2");
        edit(&mut json);
        Tokenizer::open(folder(&json, json!({})).path()).unwrap_err()
    };
    assert_mentions(refusal(|it| it["model"]["vocab"]["a"] = u32::MAX.into()), &["tokenizer.json", "over the limit"]);
    let unmergeable = |it: &mut Json| it["model"] = json!({"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]});
    assert_mentions(refusal(unmergeable), &["tokenizer.json", "not valid"]);
}

#[test]
fn any_vocabulary_keeps_its_control_tokens_from_plain_text() {
    let spelling = || "[ab<▁Ġ ]{0,3}";
    let tokens = vec((spelling(), 0..7u32, -2..2i8), 1..12);
    let models = select(vec!["gpt2", "llama", "gemma4"]);
    proptest!(seeded(150), |(model in models, tokens in tokens, merges in vec("[ab<Ġ]{1,2} [ab<Ġ]{0,2}", 1..6), text in "[ab< é]{0,12}")| {
        let column = |value: fn(&(String, u32, i8)) -> Value| Value::List(tokens.iter().map(value).collect());
        let gguf = Gguf::new()
            .with("tokenizer.ggml.model", model)
            .with("tokenizer.ggml.pre", "llama-bpe")
            .with("tokenizer.ggml.tokens", column(|it| it.0.as_str().into()))
            .with("tokenizer.ggml.token_type", column(|it| Value::U32(it.1)))
            .with("tokenizer.ggml.scores", column(|it| Value::F32(it.2.into())))
            .with("tokenizer.ggml.merges", Value::List(merges.into_iter().map(Value::Text).collect()));
        // Token 0 stands for what SentencePiece cannot spell.
        for token in open(gguf).unwrap().encode(&text).unwrap() {
            prop_assert!(![2, 3].contains(&tokens[token as usize].1) || model == "llama" && token == 0);
        }
    });
}
