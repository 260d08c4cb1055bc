//! Finds the files that a path stands for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};

use super::{Opened, Part};
use crate::{Error, Result, format::impostor, units::MIB};

/// Far above the largest real `tokenizer.json`.
const MAX_TEXT_BYTES: usize = 256 * MIB;

/// A Hugging Face model folder.
pub(crate) struct Folder(PathBuf);

pub(super) fn open(path: &Path) -> Result<Opened> {
    if path.extension().is_some_and(|extension| extension == "safetensors") && path.is_file() {
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let opened = open_folder(folder)?;
        let names = Folder(folder.to_owned()).tensor_names()?;
        if !names.iter().any(|name| path.file_name().is_some_and(|named| named == name.as_str())) {
            let weights = Vec::from_iter(names).join(", ");
            let problem =
                format!("the weights of its folder are {weights}; move it, with config.json, to a folder of its own");
            return Err(Error::invalid_model(path.display(), problem));
        }
        return Ok(opened);
    }
    if !path.is_dir() {
        return open_gguf(path);
    }
    let files = file_names(path)?;
    if files.iter().any(|name| name.ends_with(".safetensors")) {
        return open_folder(path);
    }
    // A vision projector often lies beside its model.
    let ggufs = files.iter().filter(|name| name.ends_with(".gguf") && !name.contains("mmproj"));
    let models: BTreeSet<String> = ggufs.map(|name| part_names(name).swap_remove(0)).collect();
    match Vec::from_iter(models).as_slice() {
        [model] => open_gguf(&path.join(model)),
        // A tokenizer is of use without weights.
        [] if files.iter().any(|name| name == "tokenizer.json") => open_folder(path),
        [] => Err(no_weights(path)),
        many => {
            let problem = format!("this folder has several models; name one of them: {}", many.join(", "));
            Err(Error::invalid_model(path.display(), problem))
        }
    }
}

fn open_folder(path: &Path) -> Result<Opened> {
    if path.join("adapter_config.json").exists() && !path.join("config.json").exists() {
        let problem = "this is a LoRA adapter, not a model; merge it into its base model first";
        return Err(Error::unsupported(path.display(), problem));
    }
    Ok(Opened::Safetensors(Folder(path.to_owned())))
}

fn no_weights(folder: &Path) -> Error {
    let problem = "this folder has no .gguf or .safetensors file; download the model in one of these formats";
    Error::invalid_model(folder.display(), problem)
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<io::Result<_>>()
    });
    // On some disks, macOS leaves a hidden `._NAME` beside each file.
    let visible = |names: Vec<String>| names.into_iter().filter(|name| !name.starts_with('.')).collect();
    names.map(visible).map_err(|error| Error::io(folder.display(), error))
}

fn open_gguf(path: &Path) -> Result<Opened> {
    let named = Part::open(path)?;
    let names = path.file_name().and_then(|name| name.to_str()).map(part_names).unwrap_or_default();
    if names.len() < 2 {
        return Ok(Opened::Gguf(vec![named]));
    }
    let parts = names.iter().map(|name| open_sibling(&path.with_file_name(name), names.len()));
    parts.collect::<Result<_>>().map(Opened::Gguf)
}

fn open_sibling(path: &Path, count: usize) -> Result<Part> {
    if !path.exists() {
        let problem = format!("this part of the model is missing; download all {count} parts into one folder");
        return Err(Error::invalid_model(path.display(), problem));
    }
    Part::open(path)
}

/// All the parts of `stem-00002-of-00003.gguf`, or the name alone if it is not of that form.
pub(super) fn part_names(name: &str) -> Vec<String> {
    let number = |digits: &str| digits.parse::<usize>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let split = || {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        let count = number(index).and(number(count))?;
        Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf")).collect())
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}

impl Folder {
    pub fn name_of(&self, file: &str) -> String {
        self.0.join(file).display().to_string()
    }

    /// A text file, less any byte-order mark; `None` if there is no such file.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        let mut text = String::new();
        let read = |opened: fs::File| opened.take(MAX_TEXT_BYTES as u64 + 1).read_to_string(&mut text);
        let problem = match fs::File::open(self.0.join(file)).and_then(read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(Error::io(self.name_of(file), error)),
            Ok(len) if len > MAX_TEXT_BYTES => {
                format!("it is over the limit of {MAX_TEXT_BYTES} bytes; download it again")
            }
            Ok(len) => match impostor::identify(&text.as_bytes()[..len.min(64)]) {
                Some(problem) => problem.to_owned(),
                None => return Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
            },
        };
        Err(Error::invalid_model(self.name_of(file), problem))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let invalid = |error| Error::invalid_model(self.name_of(file), format!("{error}; download the file again"));
        self.text(file)?.map(|text| serde_json::from_str(&text).map_err(invalid)).transpose()
    }

    pub fn missing(&self, file: &str) -> Error {
        Error::invalid_model(self.name_of(file), "this file is missing; download the model's whole folder")
    }

    pub fn tensor_files(&self) -> Result<Vec<Part>> {
        let names = self.tensor_names()?;
        names.iter().map(|name| open_sibling(&self.0.join(name), names.len())).collect()
    }

    /// The safetensors files: the shards that the index names, or else the single file.
    fn tensor_names(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct ShardIndex {
            weight_map: BTreeMap<String, String>,
        }
        let names: BTreeSet<String> = match self.json::<ShardIndex>("model.safetensors.index.json")? {
            Some(index) => index.weight_map.into_values().collect(),
            None if self.0.join("model.safetensors").exists() => ["model.safetensors".to_owned()].into(),
            None => file_names(&self.0)?.into_iter().filter(|name| name.ends_with(".safetensors")).collect(),
        };
        if names.is_empty() { Err(no_weights(&self.0)) } else { Ok(names) }
    }
}
