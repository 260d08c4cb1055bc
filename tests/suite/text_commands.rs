//! The commands that deal in text, as users call them. They run on the CPU.

use std::{
    io::Read,
    process::{Child, Command, Stdio},
};

use serde_json::json;
use vkinfer::{DType, Source, Tokenizer};

use crate::{
    command_line::{Desk, Printed, finish},
    support::{
        assert_mentions,
        gguf::Value,
        tiny::{Tiny, VOCABULARY},
    },
    tokenizers::{REFERENCES, gguf},
};

const GREEDY: &str = "-m tiny.gguf --backend cpu --temp 0 -n 6";

#[track_caller]
fn piped(desk: &Desk, line: &str, input: impl Into<Vec<u8>>, code: i32) -> Printed {
    finish(desk.command(line).write_stdin(input), code)
}

#[test]
fn tokenize_needs_no_gpu_and_no_model_that_can_run() {
    let desk = Desk::new();
    let mut foreign = gguf("olmo").with("general.architecture", "mamba").with("tokenizer.ggml.pre", "novel");
    foreign.tensors = Tiny::usual().gguf().tensors;
    foreign.tensors[0].type_id = 34;
    desk.write("foreign.gguf", &foreign.bytes()[..100_000]);
    assert_mentions(desk.run("tokenize -m foreign.gguf", 1).err, &["foreign.gguf", "novel", "--pre-tokenizer"]);
    for index in [0, 3, 4] {
        let mut command = desk.command("tokenize -m foreign.gguf --pre-tokenizer llama-bpe");
        command.env("VK_DRIVER_FILES", "none.json").write_stdin(REFERENCES["inputs"]["texts"][index].as_str().unwrap());
        assert_eq!(finish(&mut command, 0).out, format!("{}\n", REFERENCES["gguf"]["llama-bpe"]["ids"][index]));
    }
}

#[test]
fn a_prompt_is_the_same_from_a_flag_a_file_and_a_pipe() {
    let (desk, saved) = (Desk::new(), "\u{feff}one\r\ntwo\r\n");
    desk.write("prompt.txt", saved);
    let line = format!("run {GREEDY} --system rules");
    let by_flag = desk.run(&format!("{line} -p one\ntwo"), 0);
    // The first token, twelve letters less the merges `le` and `ne`, and the end of each message.
    assert_mentions(&by_flag.err, &["prompt: 13 tokens"]);
    for printed in [desk.run(&format!("{line} -f prompt.txt"), 0), piped(&desk, &line, saved, 0)] {
        assert_eq!(printed.out, by_flag.out);
        assert_mentions(printed.err, &["prompt: 13 tokens"]);
    }
}

#[test]
fn wrong_input_is_named() {
    let desk = Desk::new();
    desk.write("short.txt", "short");
    for (line, code, expected) in [
        ("run -m -", 2, "cannot both come from standard input"),
        ("run -m - -f -", 2, "cannot both come from standard input"),
        ("chat -m -", 2, "cannot both come from standard input"),
        ("tokenize -m -", 2, "cannot both come from standard input"),
        ("run -m tiny.gguf -p hi --pre-tokenizer novel", 2, "--pre-tokenizer"),
        ("chat -m tiny.gguf --min-p 2", 2, "--min-p"),
        ("run -m tiny.gguf -f absent.txt", 1, "-f absent.txt"),
        ("perplexity -m tiny.gguf --backend cpu -f short.txt", 1, "a chunk takes 512"),
        ("perplexity -m tiny.gguf --backend cpu -f short.txt -c 2", 2, "--ctx-size"),
        ("inspect -m short.txt", 1, "not a GGUF"),
        ("completions dos", 2, "bash"),
    ] {
        let printed = desk.run(line, code);
        assert!(printed.out.is_empty(), "{line}");
        assert_mentions(printed.err, &[expected]);
    }
}

#[test]
fn chat_remembers_reuses_the_cache_and_can_start_afresh() {
    let desk = Desk::new();
    // The cache is reused in whole pages of 16 tokens.
    let flags = format!("{GREEDY} --system rules-and-more-rules");
    let alone = desk.run(&format!("run {flags} -p hi"), 0).out;
    let printed = piped(&desk, &format!("chat {flags} -v"), "\u{feff}hi\r\n\nhi\n/clear\nhi\n/exit\nhi\n", 0);
    let second = printed.out.strip_prefix(&alone).and_then(|rest| rest.strip_suffix(&alone)).unwrap();
    assert!(second.len() > 1 && second != alone);
    let counts = printed.err.lines().filter_map(|line| line.strip_prefix("prompt: "));
    let counts = Vec::from_iter(counts.map(|line| Vec::from_iter(line.split(' ').flat_map(str::parse::<usize>))));
    assert_eq!((counts.len(), &counts[0], &counts[2]), (3, &vec![22, 0], &vec![22, 16]));
    assert!(counts[1][0] > 25 && counts[1][1] >= 16, "{counts:?}");
}

#[test]
fn chat_says_when_the_context_is_full() {
    let printed = piped(&Desk::new(), &format!("chat {GREEDY} -c 8"), "hi\nhi\n", 1);
    assert_mentions(printed.err, &["reply is cut short", "error: the context is full", "of 8", "/clear", "--ctx-size"]);
}

/// With a model that never ends its reply.
fn spawn_endless(desk: &Desk, line: &str) -> Child {
    desk.write("endless.gguf", Tiny::usual().gguf().without("tokenizer.ggml.eos_token_id").bytes());
    let mut command = Command::new(env!("CARGO_BIN_EXE_vkinfer"));
    command.args(line.split(' ')).args(["--backend", "cpu", "--seed", "1", "--temp", "9"]).current_dir(&desk.0);
    #[cfg(unix)]
    heed_ctrl_c(&mut command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Tests that a shell started in the background ignore Ctrl-C, and their children would too.
#[cfg(unix)]
#[allow(unsafe_code)]
fn heed_ctrl_c(command: &mut Command) {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        });
    }
}

#[cfg(unix)]
fn press_ctrl_c(child: &Child) {
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_a_reply_and_keeps_the_chat() {
    use std::io::{BufRead, BufReader, Write};
    let desk = Desk::new();
    let mut child = spawn_endless(&desk, "chat -m endless.gguf -v");
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    writeln!(child.stdin.as_mut().unwrap(), "hi\n{}", "o".repeat(9000)).unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    press_ctrl_c(&child);
    // A reply that had run on to the end of the context would have left a warning first.
    let verdict = log.find(|line| line.contains("the context is full")).unwrap();
    assert_mentions(verdict, &["error: ", "this message"]);
    assert_eq!(child.wait().unwrap().code(), Some(1));
}

#[cfg(unix)]
#[test]
fn ctrl_c_during_a_load_ends_it_quietly() {
    use std::{io::Write, os::unix::process::ExitStatusExt};
    let desk = Desk::new();
    let mut child = spawn_endless(&desk, "run -m - -p hi");
    let (mut pipe, bytes) = (child.stdin.take().unwrap(), Tiny::usual().gguf().bytes());
    pipe.write_all(&bytes[..bytes.len() / 2]).unwrap();
    press_ctrl_c(&child);
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.signal(), &*output.stderr), (Some(2), &[][..]));
}

#[test]
fn run_ends_quietly_when_its_reader_has_had_enough() {
    let desk = Desk::new();
    let mut child = spawn_endless(&desk, "run -m endless.gguf -p hi");
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &[][..]));
}

#[test]
fn inspect_gives_sizes_by_type_and_says_why_a_model_cannot_run() {
    let desk = Desk::new();
    let report = desk.json("inspect -m tiny.gguf");
    assert_eq!((&report["can_run"], &report["metadata"]["llama.block_count"]), (&json!(true), &json!(3)));
    assert_eq!(report["metadata"]["tokenizer.ggml.tokens"], json!({"entries": VOCABULARY}));

    let mut retired = Tiny::usual().gguf();
    retired.tensor("blk.0.ffn_up.weight").type_id = 4;
    desk.write("retired.gguf", retired.bytes());
    let report = desk.json("inspect -m retired.gguf");
    // 10 bytes hold 16 weights.
    assert_eq!(report["types"][1], json!({"name": "Q4_2", "tensors": 1, "weights": 512 * 256, "bytes": 512 * 160}));
    assert_eq!(report["can_run"], false);
    assert_mentions(&report["problem"], &["blk.0.ffn_up.weight", "Q4_2"]);

    Tiny::new(&[DType::BF16], false).write_folder(desk.0.path());
    assert_mentions(desk.run("inspect -m .", 0).out, &["hidden_size", "BF16", "cannot run", "tokenizer.json"]);
}

#[test]
fn a_models_text_cannot_drive_the_terminal() {
    let (desk, hostile) = (Desk::new(), "\x1b[2J\u{9b}1m\r\x07");
    let mut gguf = Tiny::usual().gguf().with("general.architecture", "mamba").with(hostile, hostile);
    desk.write("mamba.gguf", gguf.clone().with("list", Value::List(vec![hostile.into()])).bytes());
    gguf = gguf.with("general.architecture", "llama");
    desk.write(
        "raising.gguf",
        gguf.with("tokenizer.chat_template", &*format!("{{{{ raise_exception('{hostile}') }}}}")).bytes(),
    );
    let printed = [
        desk.run("inspect -m mamba.gguf", 0).out,
        desk.run("inspect -m mamba.gguf --json", 0).out,
        desk.run("run -m raising.gguf -p hi --backend cpu", 1).err,
    ];
    assert_mentions(&printed[0], &["cannot run", "\"mamba\" is not supported", "Q8_0"]);
    assert_eq!(desk.json("inspect -m mamba.gguf")["metadata"][hostile], hostile);
    assert!(printed.iter().all(|text| text.contains("[2J") && text.chars().all(|it| it == '\n' || !it.is_control())));
}

#[test]
fn perplexity_scores_the_second_half_of_each_chunk() {
    let (desk, tiny, text) = (Desk::new(), Tiny::usual(), "Each chunk begins anew, and the tail is left out of it.");
    let tokens = Tokenizer::open(Source::memory(tiny.gguf().bytes())).unwrap().encode_prompt(text).unwrap();
    let mut losses = Vec::new();
    for chunk in tokens.chunks(12).take(2) {
        let logits = tiny.logits(&[&[0], &chunk[1..]].concat());
        for (row, &next) in logits.chunks(VOCABULARY).zip(&chunk[1..]).skip(6) {
            losses.push(-(row[next as usize].exp() / row.iter().map(|it| it.exp()).sum::<f32>()).ln());
        }
    }
    let (mean, square) = (losses.iter().sum::<f32>() / 10.0, losses.iter().map(|it| it * it).sum::<f32>() / 10.0);
    desk.write("text.txt", text);
    let report = desk.json("perplexity -m tiny.gguf --backend cpu -f text.txt -c 12 -b 4 --chunks 2");
    assert_eq!((&report["chunks"], &report["scored_tokens"]), (&json!(2), &json!(10)));
    for (key, expected) in
        [("perplexity", mean.exp()), ("uncertainty", mean.exp() * ((square - mean * mean) / 9.0).sqrt())]
    {
        assert!((report[key].as_f64().unwrap() / f64::from(expected) - 1.0).abs() < 0.02, "{report}, not {expected}");
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let desk = Desk::new();
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(desk.run(&format!("completions {shell}"), 0).out, &["perplexity", "tensor-split", "tekken"]);
    }
}
