//! Finds the files that a path stands for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de::DeserializeOwned};

use super::{Opened, Part};
use crate::{Error, Result};

/// A Hugging Face model folder.
pub(crate) struct Folder(PathBuf);

pub(super) fn open(path: &Path) -> Result<Opened> {
    if path.extension().is_some_and(|extension| extension == "safetensors") && path.is_file() {
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        return Ok(Opened::Safetensors(Folder(folder.to_owned())));
    }
    if !path.is_dir() {
        return open_gguf(path);
    }
    let files = file_names(path)?;
    if files.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(Opened::Safetensors(Folder(path.to_owned())));
    }
    // A vision projector often lies beside its model.
    let ggufs = files.iter().filter(|name| name.ends_with(".gguf") && !name.starts_with("mmproj"));
    let models: BTreeSet<String> = ggufs.map(|name| part_names(name).swap_remove(0)).collect();
    match Vec::from_iter(models).as_slice() {
        [model] => open_gguf(&path.join(model)),
        [] => Err(Error::invalid_model(path.display(), "this folder has no .gguf or .safetensors file")),
        many => {
            let problem = format!("this folder has several models; name one of them: {}", many.join(", "));
            Err(Error::invalid_model(path.display(), problem))
        }
    }
}

fn file_names(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<io::Result<_>>()
    });
    names.map_err(|error| Error::io(folder.display(), error))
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
        match fs::read_to_string(self.0.join(file)) {
            Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io(self.name_of(file), error)),
        }
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let invalid = |error| Error::invalid_model(self.name_of(file), format!("{error}; download the file again"));
        self.text(file)?.map(|text| serde_json::from_str(&text).map_err(invalid)).transpose()
    }

    pub fn missing(&self, file: &str) -> Error {
        Error::invalid_model(self.name_of(file), "this file is missing; download the model's whole folder")
    }

    /// The safetensors files: the shards that the index names, or else the single file.
    pub fn tensor_files(&self) -> Result<Vec<Part>> {
        #[derive(Deserialize)]
        struct ShardIndex {
            weight_map: BTreeMap<String, String>,
        }
        let names: BTreeSet<String> = match self.json::<ShardIndex>("model.safetensors.index.json")? {
            Some(index) => index.weight_map.into_values().collect(),
            None if self.0.join("model.safetensors").exists() => ["model.safetensors".to_owned()].into(),
            None => file_names(&self.0)?.into_iter().filter(|name| name.ends_with(".safetensors")).collect(),
        };
        names.iter().map(|name| open_sibling(&self.0.join(name), names.len())).collect()
    }
}
