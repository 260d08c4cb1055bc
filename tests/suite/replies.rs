//! What shapes a reply: stop strings, penalties, control tokens, and the model's own advice.

use std::{
    collections::BTreeSet,
    fs,
    ops::ControlFlow,
    sync::{Arc, Mutex},
};

use vkinfer::{DType, Error, GenerateOptions, Model, ModelFile, OnProgress, Sampling, Source, StopReason};

use crate::{
    command_line::{Desk, finish},
    support::{
        assert_close,
        gguf::{Gguf, Value},
        on_cpu,
        scripted::{ADDED, CLOSE, CONTROL, END, OPEN, ORDINARY, letters, scripted, thinker},
        tiny::{Tiny, VOCABULARY},
        tokens,
    },
};

fn reply(gguf: &Gguf, flags: &str) -> String {
    let desk = Desk::new();
    desk.write("m.gguf", gguf.bytes());
    desk.run(format!("run -m m.gguf -p hi -n 20 --backend cpu {flags}").trim_end(), 0).out.trim_end().to_owned()
}

#[test]
fn a_reply_ends_before_a_stop_string() {
    let gguf = scripted(&[&letters("abcdef"), &[END]]);
    for (flags, expected) in [("-r cde", "ab"), ("-r f -r de", "abc"), ("--stop cdx", "abcdef"), ("-r efg", "abcdef")] {
        assert_eq!(reply(&gguf, flags), expected, "{flags}");
    }
    let mut options = GenerateOptions::default();
    options.stop = vec!["cd".into()];
    let mut session = Model::load(Source::memory(gguf.bytes()), &on_cpu()).unwrap().session().unwrap();
    let mut generation = session.generate(&[END], &options).unwrap();
    assert_eq!(generation.by_ref().collect::<Result<String, _>>().unwrap(), "ab");
    assert_eq!(generation.stop_reason(), Some(StopReason::StopString));
}

#[test]
fn reasoning_keeps_its_markers_and_special_shows_every_control_token() {
    assert_eq!(reply(&thinker(["<think>", "</think>"], ADDED), ""), "<think>hm</think>Yes");
    assert_eq!(reply(&thinker(["[THINK]", "[/THINK]"], CONTROL), ""), "[THINK]hm[/THINK]Yes");
    let other = thinker(["[A]", "[B]"], CONTROL);
    assert_eq!(reply(&other, ""), "hmYes");
    assert_eq!(reply(&other, "--special"), "[A]hm[B]Yes</s>");

    let model = Model::load(Source::memory(thinker(["[THINK]", "[/THINK]"], CONTROL).bytes()), &on_cpu()).unwrap();
    let text: Result<String, _> =
        model.session().unwrap().generate(&[END], &GenerateOptions::default()).unwrap().collect();
    assert_eq!(text.unwrap(), "hmYes", "the library shows none unless it is asked to");
}

#[test]
fn an_html_tag_is_text_unless_it_ends_the_text() {
    let gguf = scripted(&[&[OPEN], &letters("old"), &[CLOSE], &letters("!"), &[END]]);
    let tagged = gguf.clone().with_token(END, "<end>", CONTROL).with_token(OPEN, "<del>", ORDINARY);
    for kind in [ORDINARY, ADDED] {
        assert_eq!(reply(&tagged.clone().with_token(CLOSE, "</s>", kind), ""), "<del>old</s>!");
    }
    assert_eq!(reply(&scripted(&[&letters("ok"), &[END]]).with_token(END, "</s>", ORDINARY), ""), "ok");
}

#[test]
fn penalties_apply_to_the_prompt_and_the_reply_as_their_formula_says() {
    let tiny = Tiny::usual();
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(5);
    options.sampling = Sampling::greedy();
    options.sampling.repeat_penalty = 1.5;
    options.sampling.presence_penalty = 4.0;
    options.sampling.frequency_penalty = 9.0;
    let mut expected = tokens(3);
    for _ in 0..5 {
        let mut logits = tiny.logits(&expected).split_off((expected.len() - 1) * VOCABULARY);
        for token in BTreeSet::from_iter(&expected) {
            let count = expected.iter().filter(|it| *it == token).count() as f32;
            let logit = &mut logits[*token as usize];
            *logit = (*logit / 1.5).min(*logit * 1.5) - 4.0 - 9.0 * count;
        }
        expected.push((0..VOCABULARY).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
    }
    let mut session = Model::load(Source::memory(tiny.gguf().bytes()), &on_cpu()).unwrap().session().unwrap();
    let mut generation = session.generate(&tokens(3), &options).unwrap();
    generation.by_ref().for_each(drop);
    assert_eq!(generation.tokens(), &expected[3..]);

    let endless = scripted(&[&letters("aa")]);
    assert_eq!(reply(&endless, "--temp 0 -n 3"), "aaa");
    assert_eq!(reply(&endless, "--temp 0 -n 3 --presence-penalty 999 --repeat-last-n 0"), "aaa");
    for flag in ["--presence-penalty", "--frequency-penalty"] {
        assert!(!reply(&endless, &format!("--temp 0 -n 3 {flag} 999")).contains("aa"));
    }
}

#[test]
fn the_files_advice_is_the_default_and_a_flag_outranks_it() {
    let advised = Tiny::usual().gguf().with("general.sampling.top_k", Value::U32(1));
    let advised =
        advised.with("general.sampling.temp", Value::F32(5.0)).with("general.sampling.top_p", Value::F32(7.0));
    let greedy = reply(&Tiny::usual().gguf(), "--temp 0");
    assert_eq!(reply(&advised, "--seed 1"), greedy);
    assert_ne!(reply(&advised, "--seed 1 --top-k 0 --min-p 0 --top-p 1"), greedy);

    let folder = tempfile::tempdir().unwrap();
    Tiny::new(&[DType::BF16], true).write_folder(folder.path());
    fs::write(folder.path().join("generation_config.json"), r#"{"temperature": 0.6, "top_k": 20, "top_p": null}"#)
        .unwrap();
    let sampling = ModelFile::open(folder.path()).unwrap().recommended_sampling();
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.6, 20, 0.95));
}

#[test]
fn a_prompts_progress_is_heard_and_can_cancel_it() {
    let tiny = Tiny::usual();
    let mut options = on_cpu();
    options.batch = Some(4);
    let mut session = Model::load(Source::memory(tiny.gguf().bytes()), &options).unwrap().session().unwrap();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    session.set_progress(Some(OnProgress::new(move |it| {
        log.lock().unwrap().push((it.done, it.total));
        if it.done == 8 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })));
    assert!(matches!(session.feed(&tokens(11)), Err(Error::Cancelled)));
    session.feed(&tokens(11)[8..]).unwrap();
    assert_eq!(*heard.lock().unwrap(), [(0, 11), (4, 11), (8, 11), (0, 3), (3, 3)]);
    assert_close(session.logits().unwrap(), &tiny.logits(&tokens(11))[10 * VOCABULARY..]);
}

#[test]
fn chat_commands_work_in_a_pipe_and_an_unknown_one_is_not_sent() {
    let desk = Desk::new();
    let chat =
        |input: &str| finish(desk.command("chat -m tiny.gguf --backend cpu --temp 0 -n 6").write_stdin(input), 0);
    let alone = chat("hi\n").out;
    let printed = chat("hi\n/undo\n/frobnicate\nhi\n/quit\nhi\n");
    assert_eq!(printed.out, alone.repeat(2));
    assert!(printed.err.contains("/frobnicate is no command"));
    let answer = |text: &str| desk.run(&format!("run -m tiny.gguf --backend cpu --temp 0 -n 6 -p {text}"), 0).out;
    assert_eq!(chat("//think\n").out, answer("/think"));
    assert_eq!(chat("/etc/hosts\n").out, answer("/etc/hosts"));
}
