//! What a model's files hold, whether or not vkinfer can run it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value as Json;

use crate::{
    Error, ModelFile, Result, RopeOptions, Source, arch,
    format::{Index, Listed, gguf, safetensors},
    source::Opened,
};

/// What a model's files hold, whether or not vkinfer can run it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// A GGUF's settings, or those in a folder's `config.json`. Their text is the file's own, and
    /// may have control characters.
    pub metadata: BTreeMap<String, Json>,
    /// The largest first.
    pub types: Vec<TypeTotal>,
    /// Why vkinfer cannot run the model, if it cannot. Whether it fits is for [`ModelFile::plan`] to say.
    pub problem: Option<Error>,
}

/// All of a model's tensors of one type.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TypeTotal {
    /// Such as `Q4_K`.
    pub name: String,
    /// How many tensors there are.
    pub tensors: usize,
    /// The numbers in them.
    pub weights: usize,
    /// `None` for a type that is newer than this crate.
    pub bytes: Option<usize>,
}

impl Inspection {
    /// Reads the headers and the tokenizer. It fails only if there is no header to read.
    /// For `pre_tokenizer`, see [`ModelFile::set_pre_tokenizer`].
    pub fn read(source: impl Into<Source>, pre_tokenizer: Option<&str>) -> Result<Self> {
        let (metadata, types, index) = match source.into().open()? {
            Opened::Gguf(parts) => {
                let (metadata, listed) = gguf::list(&parts)?;
                let json = metadata.values.iter().map(|(key, value)| (key.clone(), serde_json::json!(value)));
                (json.collect(), totals(&listed), Index::of_gguf(parts, metadata, listed))
            }
            Opened::Safetensors(folder) => {
                let mut listed = Vec::new();
                for (index, part) in folder.tensor_files()?.iter().enumerate() {
                    listed.extend(safetensors::list(part, index)?);
                }
                let config = folder.json("config.json")?.unwrap_or_default();
                (config, totals(&listed), arch::read_index(Opened::Safetensors(folder)))
            }
        };
        let runs = index.and_then(|index| ModelFile::new(index, &RopeOptions::default())).and_then(|mut file| {
            pre_tokenizer.map_or(Ok(()), |name| file.set_pre_tokenizer(name))?;
            file.tokenizer().map(drop)
        });
        Ok(Self { metadata, types, problem: runs.err() })
    }
}

/// Shapes are not checked yet, so the sums saturate.
fn totals(tensors: &[Listed]) -> Vec<TypeTotal> {
    let mut by_name = BTreeMap::new();
    for Listed { element, shape, .. } in tensors {
        let empty = || TypeTotal { name: element.name.clone(), tensors: 0, weights: 0, bytes: None };
        let total = by_name.entry(&element.name).or_insert_with(empty);
        total.tensors += 1;
        total.weights = total.weights.saturating_add(shape.iter().copied().fold(1, usize::saturating_mul));
        total.bytes = element.block.map(|(weights, bytes)| total.weights.saturating_mul(bytes) / weights);
    }
    let mut totals = Vec::from_iter(by_name.into_values());
    totals.sort_by_key(|total| std::cmp::Reverse(total.bytes));
    totals
}
