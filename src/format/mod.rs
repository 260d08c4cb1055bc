//! GGUF and safetensors headers, turned into one checked tensor index.
//!
//! The index speaks GGUF: a Hugging Face folder's settings and tensor names are translated, so that
//! each architecture is written once.

pub(crate) mod gguf;
mod huggingface;
mod listing;
mod metadata;
pub(crate) mod safetensors;

use std::collections::BTreeMap;

pub(crate) use huggingface::{Names, Naming};
pub(crate) use listing::Listed;
pub(crate) use metadata::{FromValue, Metadata, Value};

use crate::{
    DType, Error, Result,
    source::{Folder, Opened, Part},
};

/// Where a tensor lies, and what it holds.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// As the file spells it.
    pub name: String,
    pub dtype: DType,
    /// The length of a row comes first.
    pub shape: Vec<usize>,
    pub part: usize,
    pub offset: usize,
}

pub(crate) struct Index {
    pub metadata: Metadata,
    /// By GGUF name.
    pub tensors: BTreeMap<String, Tensor>,
    /// Those of a folder whose types are none of a weight's.
    pub others: BTreeMap<String, Listed>,
    pub parts: Vec<Part>,
    /// Set for safetensors, whose tokenizer lies beside the weights.
    pub folder: Option<Folder>,
    naming: Option<&'static Naming>,
}

impl Index {
    /// A folder must be stored as one of the `namings` has it.
    pub fn read(source: Opened, namings: &[&'static Naming]) -> Result<Self> {
        match source {
            Opened::Gguf(parts) => {
                let (metadata, listed) = gguf::list(&parts)?;
                Self::of_gguf(parts, metadata, listed)
            }
            Opened::Safetensors(folder) => huggingface::read(folder, namings)?.checked(),
        }
    }

    /// Checks what [`gguf::list`] found.
    pub fn of_gguf(parts: Vec<Part>, metadata: Metadata, listed: Vec<Listed>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in listed {
            let file = &parts[tensor.part].name;
            insert_once(&mut tensors, tensor.name.clone(), tensor.into_supported(file)?, file)?;
        }
        Self { metadata, tensors, others: BTreeMap::new(), parts, folder: None, naming: None }.checked()
    }

    /// By GGUF name.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| match self.others.get(name) {
            Some(other) => unsupported_type(&self.parts[other.part].name, &other.name, &other.element.name),
            None => self.metadata.invalid(format!("tensor {:?} is missing", self.spelling(name))),
        })
    }

    /// What the model's own files would call a tensor.
    pub fn spelling(&self, name: &str) -> String {
        self.naming.map_or_else(|| name.to_owned(), |naming| huggingface::spelling(name, naming))
    }

    /// Checks that every tensor's size can be computed, that its file holds all of it, and that it
    /// shares no byte with another.
    fn checked(self) -> Result<Self> {
        const LARGEST_FILE: usize = 1 << 50;
        let (mut ends, mut extents) = (vec![0; self.parts.len()], Vec::new());
        for Tensor { name, dtype, shape, part, offset } in self.tensors.values() {
            let invalid = |problem: String| damaged(&self.parts[*part].name, format!("tensor {name:?} {problem}"));
            let count = shape.iter().try_fold(1usize, |count, &length| count.checked_mul(length));
            let count = count.filter(|&count| count < LARGEST_FILE && *offset < LARGEST_FILE);
            let count = count.ok_or_else(|| invalid(format!("has the shape {shape:?} at offset {offset}")))?;
            if shape.first().unwrap_or(&1) % dtype.block_weights() != 0 {
                return Err(invalid(format!("has the shape {shape:?}, whose rows are not whole {dtype} blocks")));
            }
            ends[*part] = ends[*part].max(offset + dtype.bytes(count));
            extents.push((*part, *offset, offset + dtype.bytes(count), name));
        }
        for Listed { element, shape, part, offset, .. } in self.others.values() {
            // Their header has been checked for sizes that overflow.
            let bytes = element.block.map_or(0, |(count, bytes)| shape.iter().product::<usize>() * bytes / count);
            ends[*part] = ends[*part].max(offset.saturating_add(bytes));
        }
        extents.sort();
        for (&(part, _, end, name), &(next_part, start, _, next)) in extents.iter().zip(extents.iter().skip(1)) {
            if part == next_part && start < end {
                return Err(damaged(&self.parts[part].name, format!("tensors {name:?} and {next:?} overlap")));
            }
        }
        for (part, end) in self.parts.iter().zip(ends) {
            if let Some(len) = part.len.filter(|&len| len < end) {
                return Err(part.cut_short(end, len));
            }
        }
        Ok(self)
    }
}

fn damaged(file: &str, problem: impl std::fmt::Display) -> Error {
    Error::invalid_model(file, format!("{problem}; the file is damaged, so download it again"))
}

fn unsupported_type(file: &str, tensor: &str, name: &str) -> Error {
    let supported: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
    let supported = supported.join(", ");
    Error::unsupported(file, format!("tensor {tensor:?} has the unsupported type {name}; use a file in {supported}"))
}

fn insert_once(tensors: &mut BTreeMap<String, Tensor>, key: String, tensor: Tensor, file: &str) -> Result<()> {
    match tensors.insert(key, tensor) {
        Some(earlier) => Err(damaged(file, format!("tensor {:?} appears twice", earlier.name))),
        None => Ok(()),
    }
}
