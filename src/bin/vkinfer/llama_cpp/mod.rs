//! Takes llama.cpp's command lines: each of its flags works, is accepted with a note, or is refused by name.

mod flags;
mod tensor_override;

use std::{collections::VecDeque, ffi::OsString};

use clap::{Arg, Command};
pub use tensor_override::expert_layers;

use self::flags::{NOT_NEEDED, NOT_NEEDED_TO_SERVE, REFUSED, SPELLINGS};
use crate::WrongUsage;

const SWITCH_VALUES: [&str; 7] = ["on", "off", "auto", "0", "1", "true", "false"];
const CONVERSATION: [&str; 6] = ["-cnv", "--conversation", "-i", "--interactive", "-if", "--interactive-first"];

/// A command line as clap can parse it.
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// One for each flag that was left out.
    pub notes: Vec<String>,
}

/// `program` must be built, so that its commands have the global flags.
pub fn translate(program: &Command, arguments: impl Iterator<Item = OsString>) -> Result<Translated, WrongUsage> {
    let mut rest = with_command(program, arguments.collect());
    let mut done = Translated { arguments: Vec::from_iter(rest.pop_front()), notes: Vec::new() };
    let mut command = program;
    while let Some(argument) = rest.pop_front() {
        let text = argument.to_string_lossy();
        let (name, attached) = text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
        let ours = SPELLINGS.iter().find(|(theirs, _)| *theirs == name).map(|(_, ours)| *ours);
        if let Some(flag) = find_flag(command, ours.unwrap_or(name)) {
            let spelt = ours.map(|ours| format!("{ours}{}", &text[name.len()..]).into());
            // A value is passed on unseen, whatever it looks like.
            let value = (flag.get_action().takes_values() && attached.is_none()).then(|| rest.pop_front()).flatten();
            done.arguments.extend([spelt.unwrap_or_else(|| argument.clone())].into_iter().chain(value));
        } else if let Some(note) = leave_out(command, name, attached, &mut rest)? {
            done.notes.push(note);
        } else if ours.is_some() {
            return Err(WrongUsage(format!("{name} is no flag of `vkinfer {}`; see its --help", command.get_name())));
        } else {
            command = command.find_subcommand(name).unwrap_or(command);
            done.arguments.push(argument.clone());
        }
    }
    Ok(done)
}

/// llama-cli has no commands. Its flags alone mean `run` if they have a prompt, and otherwise `chat`.
fn with_command(program: &Command, mut arguments: VecDeque<OsString>) -> VecDeque<OsString> {
    let mut words = arguments.iter().skip(1).map(|word| word.to_string_lossy());
    let first = loop {
        let Some(word) = words.next() else { return arguments };
        let is_verbosity = word.strip_prefix("-v").is_some_and(|more| more.chars().all(|letter| letter == 'v'));
        match find_flag(program, word.split('=').next().unwrap_or_default()) {
            Some(flag) if flag.get_action().takes_values() && !word.contains('=') => drop(words.next()),
            None if !is_verbosity => break word,
            _ => {}
        }
    };
    if first.starts_with('-') {
        let has = |flags: &[&str]| arguments.iter().any(|word| flags.iter().any(|flag| word == flag));
        let has_prompt =
            has(&["-p", "--prompt", "-f", "--file", "-no-cnv", "--no-conversation", "-st", "--single-turn"]);
        let command = if has_prompt && !has(&CONVERSATION) { "run" } else { "chat" };
        arguments.insert(1, command.into());
    }
    arguments
}

fn find_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| match name.strip_prefix("--") {
        Some(long) => flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long)),
        None => flag.get_short().is_some_and(|letter| name == format!("-{letter}")),
    })
}

/// Takes one of llama.cpp's own flags, with its value, and returns the note about it. `None` for any other word.
fn leave_out(
    command: &Command,
    name: &str,
    attached: Option<&str>,
    rest: &mut VecDeque<OsString>,
) -> Result<Option<String>, WrongUsage> {
    let to_serve = look_up(NOT_NEEDED_TO_SERVE, name).filter(|_| command.get_name() == "serve");
    if let Some((form, reason)) = to_serve.or_else(|| look_up(NOT_NEEDED, name)) {
        let has_switch = rest.front().is_some_and(|next| SWITCH_VALUES.iter().any(|value| next == value));
        let takes_next = attached.is_none() && (form == "=" || form == "?" && has_switch);
        if takes_next && rest.pop_front().is_none() {
            return Err(WrongUsage(format!("{name} needs a value")));
        }
        return Ok(Some(format!("{name} is not needed: {reason}")));
    }
    let Some((form, remedy)) = look_up(REFUSED, name) else { return Ok(None) };
    let value = attached.map(OsString::from).or_else(|| rest.pop_front()).unwrap_or_default();
    let value = value.to_string_lossy();
    let is_neutral = |neutral: &str| neutral == value || neutral.parse::<f64>().is_ok_and(|it| value.parse() == Ok(it));
    if form.strip_prefix('=').is_some_and(|neutrals| neutrals.split(',').any(is_neutral)) {
        return Ok(Some(format!("{name} {value} is not needed: it changes nothing")));
    }
    Err(WrongUsage(format!("{name} is a flag of llama.cpp that `vkinfer {}` lacks: {remedy}", command.get_name())))
}

/// What follows the flag's name in the table, and the row's text.
fn look_up(table: &[(&'static str, &'static str)], name: &str) -> Option<(&'static str, &'static str)> {
    table.iter().find_map(|&(entries, text)| {
        let (_, form) = entries.split_whitespace().map(name_and_form).find(|(known, _)| *known == name)?;
        Some((form, text))
    })
}

fn name_and_form(entry: &str) -> (&str, &str) {
    entry.split_at(entry.find(['=', '?']).unwrap_or(entry.len()))
}

/// Adds llama.cpp's spellings to the help of a command's flags, and its other flags to the long help.
pub fn document(command: Command) -> Command {
    let command = command.mut_args(|flag| {
        let is_ours = |(_, ours): &&(&str, &str)| ours.strip_prefix("--") == flag.get_long();
        let spellings = Vec::from_iter(SPELLINGS.iter().filter(is_ours).map(|(theirs, _)| *theirs)).join(", ");
        let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        if spellings.is_empty() { flag } else { flag.help(format!("{help} [also: {spellings}]")) }
    });
    if !["run", "chat"].contains(&command.get_name()) {
        return command;
    }
    command.after_long_help(format!(
        "Flags of llama.cpp that are accepted, and not needed:\n{}\nFlags of llama.cpp that are refused:\n{}",
        listing(NOT_NEEDED),
        listing(REFUSED)
    ))
}

fn listing(table: &[(&str, &str)]) -> String {
    let rows = table.iter().map(|(entries, text)| {
        let names = Vec::from_iter(entries.split_whitespace().map(|entry| name_and_form(entry).0));
        let lines = Vec::from_iter(names.chunks(6).map(|names| names.join(", "))).join(",\n  ");
        format!("  {lines}\n          {text}\n")
    });
    rows.collect()
}
