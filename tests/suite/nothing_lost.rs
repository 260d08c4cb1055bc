//! No input is overwritten, dropped or misread.

use std::fs;

use serde_json::json;
use vkinfer::{DType, Message, Model, Source, Tokenizer};

use crate::{
    command_line::{Desk, finish},
    support::{assert_mentions, logits, on_cpu, tiny::Tiny, tokens},
    tokenizers::tokenizer_json,
};

const GREEDY: &str = "-m tiny.gguf --backend cpu --temp 0 -n 6";

/// As it is; as Notepad saves it; and in UTF-16 of either order, as PowerShell does.
fn as_people_save(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    [text.into(), windows.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
}

#[cfg(unix)]
fn in_shell(desk: &Desk, script: &str) -> assert_cmd::Command {
    let mut shell = assert_cmd::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_vkinfer")]).current_dir(&desk.0);
    shell
}

#[cfg(unix)]
fn snapshot(folder: &std::path::Path) -> Vec<(std::path::PathBuf, Option<Vec<u8>>)> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), fs::read(path).ok())).collect()
}

#[cfg(unix)]
#[test]
fn no_output_overwrites_an_input() {
    let desk = Desk::new();
    let folder = desk.0.path();
    Tiny::new(&[DType::BF16], true).write_folder(folder);
    desk.write("prompt.txt", "hi");
    desk.write("weights", Tiny::usual().gguf().bytes());
    fs::hard_link(folder.join("prompt.txt"), folder.join("twin.txt")).unwrap();
    fs::hard_link(folder.join("config.json"), folder.join("settings")).unwrap();
    std::os::unix::fs::symlink("tiny.gguf", folder.join("link.json")).unwrap();
    let before = snapshot(folder);
    for line in [
        "run -m tiny.gguf -p hi --trace tiny.gguf",
        "--trace ./tiny.gguf inspect -m tiny.gguf",
        "run -m weights -p hi --trace weights",
        "run -m - -p hi --trace weights <weights",
        "run -m tiny.gguf -p hi --trace link.json",
        "run -m tiny.gguf -f prompt.txt --trace twin.txt",
        "run -m tiny.gguf --trace prompt.txt <prompt.txt",
        "chat -m tiny.gguf -sysf prompt.txt --trace prompt.txt",
        "perplexity -m tiny.gguf -f prompt.txt --trace prompt.txt",
        "plan -m . --trace config.json",
        "plan -m . --trace settings",
        "logits -m weights --tokens 1 --out weights",
        "logits -m . --tokens 1 --out model.safetensors.index.json",
        "logits -m tiny.gguf --tokens 1 --out new.npy --trace new.npy",
    ] {
        assert_mentions(finish(&mut in_shell(&desk, &format!("\"$0\" {line}")), 1).err, &["would overwrite"]);
        assert!(snapshot(folder) == before, "{line}");
    }
    // An earlier output is no input, even in the model's folder.
    for _ in 0..2 {
        desk.run("logits -m . --tokens 1 --out out.npy --trace trace.json --backend cpu -c 8", 0);
    }
}

/// The model takes the last descriptor, so that `/proc/meminfo` cannot be opened.
#[cfg(target_os = "linux")]
#[test]
fn a_model_runs_when_the_free_memory_cannot_be_read() {
    let desk = Desk::new();
    let line = format!("run {GREEDY} -p hi -c 64");
    let starved = finish(&mut in_shell(&desk, &format!("ulimit -n 4 && exec \"$0\" {line}")), 0);
    assert_eq!(starved.out, desk.run(&line, 0).out);
}

#[test]
fn a_prompt_joins_a_file_or_a_pipe() {
    let desk = Desk::new();
    let expected = desk.run(&format!("run {GREEDY} -p Sum\n\nthe\tnote"), 0);
    desk.write("note.txt", "the\tnote\n");
    let by_pipe = finish(desk.command(&format!("run {GREEDY} -p Sum -f -")).write_stdin("the\tnote\n"), 0);
    for printed in [by_pipe, desk.run(&format!("run {GREEDY} -f note.txt -p Sum"), 0)] {
        assert_eq!(printed.out, expected.out);
        assert_eq!(printed.err.split(',').next(), expected.err.split(',').next(), "as many tokens, and no warning");
    }
}

#[cfg(unix)]
#[test]
fn a_plain_prompt_leaves_standard_input_unread_and_says_so() {
    let desk = Desk::new();
    let script = format!("while read line; do \"$0\" run {GREEDY} -p \"$line\" >/dev/null; done");
    let printed = finish(in_shell(&desk, &script).write_stdin("one\ntwo\nthree\n"), 0);
    assert_eq!(printed.err.matches("reply: ").count(), 3);
    assert_eq!(printed.err.matches("standard input is left unread; add -f -").count(), 2, "{}", printed.err);
}

#[test]
fn a_prompt_reads_the_same_however_it_was_saved() {
    let desk = Desk::new();
    let text = "é🦀\ntwo";
    let counted =
        |printed: crate::command_line::Printed| (printed.out, printed.err.split(',').next().map(str::to_owned));
    let expected = counted(desk.run(&format!("run {GREEDY} --system {text} -p {text}"), 0));
    let conversation = finish(desk.command(&format!("chat {GREEDY}")).write_stdin(text), 0).out;
    for saved in as_people_save(text) {
        desk.write("saved.txt", &saved);
        let line = format!("run {GREEDY} --system-prompt-file saved.txt");
        assert_eq!(counted(desk.run(&format!("{line} -f saved.txt"), 0)), expected);
        assert_eq!(counted(finish(desk.command(&line).write_stdin(saved.clone()), 0)), expected);
        assert_eq!(finish(desk.command(&format!("chat {GREEDY}")).write_stdin(saved), 0).out, conversation);
    }
}

#[test]
fn what_is_not_text_is_refused_by_name() {
    let desk = Desk::new();
    for (bytes, problem) in
        [(&b"h\0i\0"[..], "has NUL bytes"), (b"caf\xe9", "is not UTF-8"), (b"\xff\xfeh\0i", "is not UTF-8")]
    {
        desk.write("odd.txt", bytes);
        assert_mentions(desk.run(&format!("run {GREEDY} -f odd.txt"), 1).err, &[&format!("odd.txt {problem}")]);
        for command in ["run", "chat"] {
            let printed = finish(desk.command(&format!("{command} {GREEDY}")).write_stdin(bytes), 1);
            assert_mentions(printed.err, &[&format!("standard input {problem}")]);
        }
    }
}

#[test]
fn a_folder_reads_the_same_however_its_json_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    Tiny::new(&[DType::BF16], true).write_folder(folder.path());
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap().replace(['\u{feff}', '\r'], "");
    let files = [
        ("config.json", read("config.json")),
        ("model.safetensors.index.json", read("model.safetensors.index.json")),
        ("tokenizer.json", format!("{:#}", tokenizer_json("qwen2"))),
        ("tokenizer_config.json", json!({"eos_token": "</s>"}).to_string()),
        ("generation_config.json", json!({"eos_token_id": 77}).to_string()),
        ("chat_template.jinja", "é\n{{ messages[0].content + eos_token }}".to_owned()),
    ];
    let results = [0, 1, 2, 3].map(|way| {
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), &as_people_save(text)[way]).unwrap());
        let model = Model::load(folder.path(), &on_cpu()).unwrap();
        let tokenizer = model.tokenizer().unwrap();
        assert!(tokenizer.ends_text(77));
        (logits(&model, &tokens(2)), tokenizer.encode_chat(&[Message::user("hi")]).unwrap())
    });
    assert!(results.iter().all(|result| *result == results[0]));
    fs::write(folder.path().join("config.json"), b"{\0}\0").unwrap();
    assert_mentions(Model::load(folder.path(), &on_cpu()).unwrap_err(), &["config.json", "NUL", "UTF-8"]);
}

#[test]
fn a_prompt_that_is_too_long_says_so() {
    let desk = Desk::new();
    for len in [20_000, 9 << 20] {
        desk.write("long.txt", "x".repeat(len));
        assert_mentions(desk.run(&format!("run {GREEDY} -f long.txt"), 1).err, &["the prompt is too long"]);
    }
    let twice = Tiny::usual().gguf().with("tokenizer.chat_template", "{{ messages[0].content + messages[0].content }}");
    let tokenizer = Tokenizer::open(Source::memory(twice.bytes())).unwrap();
    assert_mentions(tokenizer.encode_chat(&[Message::user("x".repeat(5 << 20))]).unwrap_err(), &["prompt is too long"]);
    let huge = "x".repeat(Tokenizer::MAX_TEXT_BYTES + 1);
    assert_mentions(tokenizer.encode(&huge).unwrap_err(), &["too long", "256"]);
    #[cfg(unix)]
    assert_mentions(desk.run(&format!("run {GREEDY} -f /dev/zero"), 1).err, &["/dev/zero is too long"]);
}
