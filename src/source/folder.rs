//! A Hugging Face model folder: settings as text, and weights as safetensors.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use regex_automata::meta::Regex;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Part, decode_text};
use crate::{Error, Result, source::impostor, units::MIB};

/// Far above the largest real `tokenizer.json`.
const MAX_TEXT_BYTES: usize = 256 * MIB;

const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// What is read of a folder beside its weights.
pub const SETTINGS_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "1_Pooling/config.json",
    SHARD_INDEX,
];

/// Where a folder's files are: on a disk, or on the hub.
pub(super) trait Files: Send + Sync {
    fn names(&self) -> Result<Vec<String>>;

    /// What errors call a file.
    fn name_of(&self, file: &str) -> String;

    /// `None` if there is no such file.
    fn open(&self, file: &str) -> Result<Option<Part>>;
}

pub(crate) struct Folder(Box<dyn Files>);

impl Folder {
    pub(super) fn new(files: impl Files + 'static) -> Self {
        Self(Box::new(files))
    }

    pub fn name_of(&self, file: &str) -> String {
        self.0.name_of(file)
    }

    /// `None` if there is no such file.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        let Some(part) = self.0.open(file)? else { return Ok(None) };
        let invalid = |problem: &str| Error::invalid_model(&part.name, problem);
        let mut bytes = Vec::new();
        let read = part.reader().take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes);
        if read.map_err(|error| Error::io(&part.name, error))? > MAX_TEXT_BYTES {
            return Err(invalid(&format!("it is over the limit of {MAX_TEXT_BYTES} bytes; download it again")));
        }
        if let Some(problem) = impostor::identify(&bytes[..bytes.len().min(64)]) {
            return Err(invalid(problem));
        }
        decode_text(&bytes).map(Some).map_err(|problem| invalid(&format!("it {problem}")))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let invalid = |error| Error::invalid_model(self.name_of(file), format!("{error}; download the file again"));
        let Some(text) = self.text(file)? else { return Ok(None) };
        let text = if file == "config.json" { with_words_quoted(&text) } else { text };
        serde_json::from_str(&text).map_err(invalid)
    }

    pub fn missing(&self, file: &str) -> Error {
        Error::invalid_model(self.name_of(file), "this file is missing; download the model's whole folder")
    }

    pub fn tensor_files(&self) -> Result<Vec<Part>> {
        let names = self.tensor_names()?;
        let open = |name: &String| self.0.open(name)?.ok_or_else(|| missing_part(&self.name_of(name), names.len()));
        names.iter().map(open).collect()
    }

    /// As in `transformers`, the single file comes before an index, which may have outlived its shards.
    pub(super) fn tensor_names(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct ShardIndex {
            weight_map: BTreeMap<String, String>,
        }
        let present = self.0.names()?;
        if present.iter().any(|name| name == SINGLE_FILE) {
            return Ok([SINGLE_FILE.to_owned()].into());
        }
        let names: BTreeSet<String> = match self.json::<ShardIndex>(SHARD_INDEX)? {
            Some(index) => index.weight_map.into_values().collect(),
            None => present.into_iter().filter(|name| name.ends_with(".safetensors")).collect(),
        };
        if names.is_empty() { Err(no_weights(&self.name_of(""))) } else { Ok(names) }
    }
}

/// Python writes numbers that are not finite as bare words, which JSON does not allow. Mamba's configs have one.
fn with_words_quoted(json: &str) -> String {
    let string_or_word = Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("the pattern is valid");
    let mut quoted = String::new();
    let mut copied = 0;
    for word in string_or_word.find_iter(json).filter(|found| !json[found.range()].starts_with('"')) {
        quoted += &format!("{}\"{}\"", &json[copied..word.start()], &json[word.range()]);
        copied = word.end();
    }
    quoted + &json[copied..]
}

pub(super) fn no_weights(folder: &str) -> Error {
    let problem = "this folder has no .gguf or .safetensors file; download the model in one of these formats";
    Error::invalid_model(folder, problem)
}

pub(super) fn missing_part(file: &str, count: usize) -> Error {
    Error::invalid_model(file, format!("this part of the model is missing; download all {count} parts into one folder"))
}
