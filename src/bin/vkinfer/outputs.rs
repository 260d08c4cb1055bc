//! Keeps a flag that names an output from overwriting an input, or any model.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use clap::ArgMatches;
use same_file::Handle;
use vkinfer::{hub::Hub, internal::SETTINGS_FILES};

/// The flags of any command that name a file to write, and to read.
const OUTPUTS: [&str; 2] = ["trace", "out"];
const INPUTS: [&str; 7] =
    ["model", "file", "system_prompt_file", "chat_template_file", "json_schema_file", "lark_file", "tools"];

pub fn check(flags: &ArgMatches) -> Result<()> {
    let path = |id: &str| flags.try_get_one::<PathBuf>(id).ok().flatten();
    for flag in OUTPUTS {
        let Some(output) = path(flag) else { continue };
        let mut inputs = INPUTS.into_iter().filter_map(path);
        let mut others = OUTPUTS.into_iter().filter(|&other| other != flag).filter_map(path);
        let victim = if is_part_of_a_model(output) {
            "a model's file"
        } else if inputs.any(|input| is_within(output, input)) || is_standard_input(output) {
            "an input"
        } else if others.any(|other| is_same(output, other)) {
            "another output"
        } else {
            continue;
        };
        bail!("--{flag} {} would overwrite {victim}; name another file", output.display());
    }
    Ok(())
}

/// Whichever model's: a split model has parts that no flag names, and a download has no path yet.
fn is_part_of_a_model(path: &Path) -> bool {
    if path.extension().is_some_and(|it| it == "gguf" || it == "safetensors") {
        return true;
    }
    let Some(real) = path.canonicalize().ok().filter(|real| real.is_file()) else { return false };
    let mut magic = [0; 4];
    let is_gguf = File::open(&real).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"GGUF";
    is_gguf
        || has_model_name(path)
        || has_model_name(&real)
        || Hub::default().cache.canonicalize().is_ok_and(|it| real.starts_with(it))
}

fn has_model_name(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.ends_with(".safetensors") || SETTINGS_FILES.contains(&name))
}

/// Whether `output` is the input, or under another name one of the files of a model's folder.
fn is_within(output: &Path, input: &Path) -> bool {
    let entries = fs::read_dir(input).into_iter().flatten().flatten().map(|entry| entry.path());
    is_same(output, input) || entries.filter(|path| has_model_name(path)).any(|path| is_same(output, &path))
}

fn is_same(a: &Path, b: &Path) -> bool {
    // Opening a pipe to compare it could wait for ever, and a device loses nothing.
    match a.exists() {
        true => a.is_file() && b.is_file() && same_file::is_same_file(a, b).unwrap_or(false),
        false => std::path::absolute(a).ok() == std::path::absolute(b).ok(),
    }
}

fn is_standard_input(path: &Path) -> bool {
    path.is_file() && Handle::stdin().is_ok_and(|stdin| Handle::from_path(path).is_ok_and(|file| file == stdin))
}
