//! `chat` and `run` at a pseudo-terminal.

use std::process::Command;

use rexpect::{
    process::wait::WaitStatus,
    session::{PtySession, spawn_command},
};

use crate::{
    command_line::Desk,
    support::{
        assert_mentions,
        gguf::Gguf,
        scripted::{ADDED, CONTROL, END, letters, scripted, thinker},
    },
};

/// The line editor writes this when it starts to take keys.
const EDITING: &str = "\x1b[?2004h";

struct Terminal {
    session: PtySession,
    _desk: Desk,
}

impl Terminal {
    fn start(gguf: &Gguf, line: &str) -> Self {
        let desk = Desk::new();
        desk.write("m.gguf", gguf.bytes());
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkinfer"));
        command.args(line.split(' ')).args(["-m", "m.gguf", "--backend", "cpu"]).current_dir(&desk.0);
        command.env("TERM", "xterm").env_remove("NO_COLOR").env_remove("CLICOLOR");
        Self { session: spawn_command(command, Some(120_000)).unwrap(), _desk: desk }
    }

    fn chat(gguf: &Gguf, flags: &str) -> Self {
        let mut terminal = Self::start(gguf, &format!("chat {flags}"));
        terminal.until(EDITING);
        terminal
    }

    #[track_caller]
    fn until(&mut self, text: &str) -> String {
        self.session.exp_string(text).unwrap()
    }

    fn press(&mut self, keys: &str) {
        self.session.send(keys).unwrap();
        self.session.flush().unwrap();
    }

    /// Types a line, and returns what is shown until the next one can be typed.
    #[track_caller]
    fn enter(&mut self, line: &str) -> String {
        self.press(&format!("{line}\r"));
        self.until(EDITING)
    }

    /// The same, but only the length of the prompt that `-v` reports.
    #[track_caller]
    fn prompt_tokens(&mut self, line: &str) -> usize {
        let shown = self.enter(line);
        let count = shown.split("prompt: ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
        count.unwrap_or_else(|| panic!("{shown:?}"))
    }

    #[track_caller]
    fn finish(mut self) -> String {
        let shown = self.session.exp_eof().unwrap();
        assert!(matches!(self.session.process.wait(), Ok(WaitStatus::Exited(_, 0))), "{shown:?}");
        shown
    }
}

fn says_ok() -> Gguf {
    scripted(&[&letters("OK"), &[END]])
}

#[test]
fn ctrl_c_stops_each_reply_and_discards_a_line() {
    let mut terminal = Terminal::chat(&scripted(&[&letters("xyzx")]), "-t 1");
    for _ in 0..2 {
        terminal.press("hi\r");
        terminal.until("xyzxyz");
        terminal.press("\x03");
        assert!(!terminal.until(EDITING).contains("the context is full"));
    }
    terminal.press("unsent\x03");
    assert!(!terminal.until(EDITING).contains("xyz"));
    terminal.press("\x04");
    terminal.finish();
}

#[test]
fn commands_work_and_an_unknown_one_is_not_sent() {
    let mut terminal = Terminal::chat(&says_ok(), "-v");
    assert_mentions(terminal.enter("/help"), &["/undo", "/clear", "/quit", "Alt-Enter"]);
    assert_mentions(terminal.enter("/undo"), &["nothing to undo"]);
    // A first token, and then each message's letters and its end.
    assert_eq!(terminal.prompt_tokens("hi"), 1 + 3);
    assert_eq!(terminal.prompt_tokens("hi"), 1 + 3 * 3);
    terminal.enter("/undo");
    let unknown = terminal.enter("/reset");
    assert!(unknown.contains("/reset is no command") && !unknown.contains("OK"), "{unknown:?}");
    assert_eq!(terminal.prompt_tokens("hi"), 1 + 3 * 3);
    terminal.press("/quit\r");
    terminal.finish();
}

#[test]
fn a_newline_can_be_typed_or_pasted() {
    let mut terminal = Terminal::chat(&says_ok(), "-v");
    for keys in ["x\x1b\ry", "\x1b[200~x\ny\x1b[201~"] {
        assert_eq!(terminal.prompt_tokens(keys), 1 + 4, "{keys:?}");
        terminal.enter("/clear");
    }
    assert!(!terminal.enter("x\\").contains("OK"));
    assert_eq!(terminal.prompt_tokens("y"), 1 + 4);
}

#[test]
fn a_full_context_offers_to_drop_the_oldest_turns() {
    let mut terminal = Terminal::chat(&says_ok(), "-v -c 20");
    for turn in 0..3 {
        assert_eq!(terminal.prompt_tokens("hi"), 4 + 6 * turn);
    }
    terminal.enter("hi");
    terminal.until("Drop the oldest 2 of 3 turns? [Y/n]");
    assert_mentions(terminal.enter("n"), &["the context is full", "/clear"]);
    terminal.enter("hi");
    assert_eq!(terminal.prompt_tokens(""), 4 + 6);
    assert_mentions(terminal.enter(&"x".repeat(30)), &["the context is full", "shorten it"]);
    assert_eq!(terminal.prompt_tokens("hi"), 4 + 12);
}

#[test]
fn a_long_prompt_shows_progress_and_a_short_one_does_not() {
    let shown = |letters: usize| Terminal::start(&says_ok(), &format!("run -b 64 -p {}", "x".repeat(letters))).finish();
    assert_mentions(shown(598), &["reading the prompt", "/600 tokens", "OK"]);
    assert!(!shown(20).contains("reading the prompt"));
}

/// The text that is shown dim, and the line that follows it.
fn dim_and_answer(shown: &str) -> (String, &str) {
    let runs = Vec::from_iter(shown.split("\x1b[2m").skip(1).map(|run| run.split_once("\x1b[0m").unwrap()));
    (runs.iter().map(|(dim, _)| *dim).collect(), runs.last().unwrap().1.lines().nth(1).unwrap())
}

#[test]
fn reasoning_is_dim_and_the_answer_starts_a_line() {
    for (markers, kind) in [(["<think>", "</think>"], ADDED), (["[THINK]", "[/THINK]"], CONTROL)] {
        let shown = Terminal::start(&thinker(markers, kind), "run -p hi").finish();
        assert_eq!(dim_and_answer(&shown), (markers.join("hm"), "Yes"));
    }
    let opened = thinker(["<think>", "</think>"], ADDED).with("tokenizer.chat_template", "hi<think>");
    assert_eq!(dim_and_answer(&Terminal::start(&opened, "run -p hi").finish()), ("hm</think>".into(), "Yes"));
}
