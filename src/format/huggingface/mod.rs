//! Translates a Hugging Face folder's settings and tensor names into GGUF's.

mod names;
mod settings;

use std::collections::BTreeMap;

use serde_json::Value as Json;

pub(super) use self::names::spelling;
use super::{Index, insert_once, safetensors};
use crate::{Error, Result, source::Folder};

const CONFIG: &str = "config.json";

/// Hugging Face's names, each with GGUF's.
pub(crate) type Names = &'static [(&'static str, &'static str)];

/// How `transformers` stores one kind of model, where that differs from the usual.
pub(crate) struct Naming {
    pub model_types: &'static [&'static str],
    /// As GGUF names it.
    pub architecture: &'static str,
    /// Keys of `config.json` that this kind of model heeds. Of two for one setting, the later wins.
    pub settings: &'static [Names],
    /// Modules, without the model's prefix or the layer's.
    pub tensors: &'static [Names],
    /// What `transformers` assumes where a `config.json` is silent, and GGUF assumes otherwise.
    pub defaults: fn() -> Json,
    /// Rewrites what the tables cannot express.
    pub amend: fn(&mut Json),
}

impl Naming {
    pub const USUAL: Self = Self {
        model_types: &[],
        architecture: "",
        settings: &[],
        tensors: &[],
        defaults: || Json::Null,
        amend: |_| {},
    };
}

pub(super) fn read(folder: Folder, namings: &[&'static Naming]) -> Result<Index> {
    let config: Json = folder.json(CONFIG)?.ok_or_else(|| folder.missing(CONFIG))?;
    let file = folder.name_of(CONFIG);
    let naming = naming_of(&config, &file, namings)?;
    let quantisations = [&config["quantization_config"], &config["text_config"]["quantization_config"]];
    if quantisations.iter().any(|it| !it.is_null() && it["quant_method"] != "mxfp4") {
        return Err(Error::unsupported(&file, "quantised safetensors are not supported; use a GGUF of this model"));
    }
    let metadata = settings::translate(&config, naming, file)?;

    let parts = folder.tensor_files()?;
    let mut tensors = BTreeMap::new();
    let mut others = BTreeMap::new();
    for (index, part) in parts.iter().enumerate() {
        for listed in safetensors::list(part, index)? {
            let Some(key) = names::translate(&listed.name, naming) else { continue };
            match listed.element.supported {
                Some(_) => insert_once(&mut tensors, key, listed.into_supported(&part.name)?, &part.name)?,
                None => drop(others.insert(key, listed)),
            }
        }
    }
    // Of two tied tensors, either may be the one that was saved.
    let is_tied = metadata.get(&format!("{}.tied_output", naming.architecture))? != Some(false);
    if is_tied && !tensors.contains_key("token_embd.weight") {
        let output = tensors.remove("output.weight");
        tensors.extend(output.map(|tensor| ("token_embd.weight".to_owned(), tensor)));
    }
    Ok(Index { metadata, tensors, others, parts, folder: Some(folder), naming: Some(naming) })
}

/// A model that also takes images may go by the type of its text part.
fn naming_of(config: &Json, file: &str, namings: &[&'static Naming]) -> Result<&'static Naming> {
    let name = config["model_type"].as_str().ok_or_else(|| Error::invalid_model(file, "model_type is missing"))?;
    let named = |name: &str| namings.iter().copied().find(|naming| naming.model_types.contains(&name));
    named(name).or_else(|| named(config["text_config"]["model_type"].as_str()?)).ok_or_else(|| {
        let known = Vec::from_iter(namings.iter().flat_map(|naming| naming.model_types).copied());
        Error::unsupported(file, format!("the model_type {name:?} is not supported; use one of: {}", known.join(", ")))
    })
}
