//! Finds the files that a path stands for.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    Folder, Opened, Part,
    folder::{Files, missing_part, no_weights},
};
use crate::{Error, Result};

struct Directory(PathBuf);

impl Files for Directory {
    fn names(&self) -> Result<Vec<String>> {
        file_names(&self.0)
    }

    fn name_of(&self, file: &str) -> String {
        if file.is_empty() { self.0.display().to_string() } else { self.0.join(file).display().to_string() }
    }

    fn open(&self, file: &str) -> Result<Option<Part>> {
        match Part::open(&self.0.join(file)) {
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }
}

pub(super) fn open(path: &Path) -> Result<Opened> {
    if path.extension().is_some_and(|extension| extension == "safetensors") && path.is_file() {
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let opened = open_folder(folder)?;
        let names = Folder::new(Directory(folder.to_owned())).tensor_names()?;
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
        [] => Err(no_weights(&path.display().to_string())),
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
    Ok(Opened::Safetensors(Folder::new(Directory(path.to_owned()))))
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
        return Err(missing_part(&path.display().to_string(), count));
    }
    Part::open(path)
}

/// All the parts of `stem-00002-of-00003.gguf` or `.safetensors`, or the name alone if it is not of that form.
pub(super) fn part_names(name: &str) -> Vec<String> {
    let number = |digits: &str| digits.parse::<usize>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let split = || {
        let (rest, extension) = name.rsplit_once('.').filter(|(_, it)| ["gguf", "safetensors"].contains(it))?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        let count = number(index).and(number(count))?;
        Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.{extension}")).collect())
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}
