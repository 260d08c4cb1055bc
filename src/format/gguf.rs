//! The header of GGUF versions 2 and 3, in one file or split over several.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use super::{Listed, Metadata, Value, damaged, listing::Element};
use crate::{Error, Result, source::Part, source::impostor, units::MIB};

// Limits far above any real model. Nothing is allocated ahead of the bytes that fill it.
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 64 * MIB;
const MAX_LIST_ENTRIES: usize = 1 << 23;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: usize = 4;
const MAX_HEADER_BYTES: usize = 512 * MIB;

/// The model's settings, and the tensors of all its parts.
pub(crate) fn list(parts: &[Part]) -> Result<(Metadata, Vec<Listed>)> {
    let mut tensors = Vec::new();
    let mut by_number = BTreeMap::new();
    let mut count = 1;
    for (index, part) in parts.iter().enumerate() {
        let mut reader = Reader { part, bytes: part.reader(), offset: 0, list_entries: 0 };
        let (metadata, listed) = reader.header(index)?;
        count = metadata.get("split.count")?.unwrap_or(1).max(count);
        let number: usize = metadata.get("split.no")?.unwrap_or(0);
        if let Some(other) = by_number.insert(number, metadata) {
            let problem = format!("this and {} are the same part; give each part of one model once", other.file);
            return Err(Error::invalid_model(&part.name, problem));
        }
        tensors.extend(listed);
    }
    let missing = (0..count).find(|number| !by_number.contains_key(number));
    match (missing, by_number.remove(&0)) {
        (None, Some(metadata)) => Ok((metadata, tensors)),
        (missing, _) => {
            let number = missing.unwrap_or(0) + 1;
            let problem = format!(
                "part {number} of {count} of this split model is missing; keep all the parts in one folder, \
                 named like NAME-{number:05}-of-{count:05}.gguf"
            );
            Err(Error::invalid_model(&parts[0].name, problem))
        }
    }
}

struct Reader<'a, R> {
    part: &'a Part,
    bytes: R,
    offset: usize,
    list_entries: usize,
}

impl<R: Read> Reader<'_, R> {
    fn header(&mut self, part: usize) -> Result<(Metadata, Vec<Listed>)> {
        self.signature()?;
        let tensor_count = self.count("tensors", MAX_TENSORS)?;
        let mut metadata =
            Metadata { file: self.part.name.clone(), values: BTreeMap::new(), spellings: BTreeMap::new() };
        for _ in 0..self.count("settings", MAX_KEYS)? {
            let (key, kind) = (self.text()?, self.u32()?);
            if metadata.values.contains_key(&key) {
                return Err(self.damaged(format!("the setting {key:?} appears twice")));
            }
            metadata.values.insert(key, self.value(kind, 0)?);
        }
        let mut tensors = (0..tensor_count).map(|_| self.tensor(part)).collect::<Result<Vec<_>>>()?;
        let alignment: usize = metadata.get("general.alignment")?.unwrap_or(32);
        if !(1..=1 << 30).contains(&alignment) {
            return Err(self.damaged(format!("general.alignment is {alignment}")));
        }
        for tensor in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(self.offset.next_multiple_of(alignment));
        }
        Ok((metadata, tensors))
    }

    fn signature(&mut self) -> Result<()> {
        let name = &self.part.name;
        let head = self.up_to(8)?;
        if let Some(problem) = impostor::identify(&head) {
            return Err(Error::invalid_model(name, problem));
        }
        let unsupported = |what: String| Err(Error::unsupported(name, format!("{what}; download a current GGUF")));
        match head.split_at(head.len().min(4)) {
            (b"GGUF", [2 | 3, 0, 0, 0]) => Ok(()),
            (b"GGUF", [0, 0, 0, 1..=3]) => unsupported("this GGUF is big-endian".into()),
            (b"GGUF", &[a, b, c, d]) => {
                unsupported(format!("this is GGUF version {}, not 2 or 3", u32::from_le_bytes([a, b, c, d])))
            }
            (magic, _) if b"GGUF".starts_with(magic) => Err(self.part.cut_short(24, head.len())),
            _ => Err(Error::invalid_model(name, "this is not a GGUF file; give a .gguf file or a safetensors folder")),
        }
    }

    fn tensor(&mut self, part: usize) -> Result<Listed> {
        let name = self.text()?;
        let dimensions = self.u32()? as usize;
        if dimensions > MAX_DIMENSIONS {
            return Err(self.damaged(format!("tensor {name:?} has {dimensions} dimensions")));
        }
        let shape = (0..dimensions).map(|_| self.usize()).collect::<Result<_>>()?;
        Ok(Listed { name, shape, part, element: Element::ggml(self.u32()?), offset: self.usize()? })
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Int(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Int(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Int(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Int(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Int(self.u32()?.into()),
            5 => Value::Int(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?).into()),
            7 => Value::Bool(self.array()? != [0]),
            8 => Value::Text(self.text()?),
            9 if depth == MAX_NESTING => return Err(self.damaged(format!("lists nest over {MAX_NESTING} deep"))),
            9 => {
                let kind = self.u32()?;
                let count = self.count("list entries", MAX_LIST_ENTRIES - self.list_entries)?;
                self.list_entries += count;
                Value::List((0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_>>()?)
            }
            10 => Value::Int(self.usize()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Int(i64::from_le_bytes(self.array()?)),
            12 => Value::Float(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.damaged(format!("a setting has the unknown type {kind}"))),
        })
    }

    fn text(&mut self) -> Result<String> {
        let len = self.count("bytes of text", MAX_TEXT_BYTES.min(MAX_HEADER_BYTES.saturating_sub(self.offset)))?;
        let end = self.offset + len;
        let bytes = self.up_to(len)?;
        if bytes.len() < len {
            return Err(self.part.cut_short(end, self.offset));
        }
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        match self.usize()? {
            count if count <= limit => Ok(count),
            count => Err(self.damaged(format!("the header claims {count} {what}, over the limit of {limit}"))),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn usize(&mut self) -> Result<usize> {
        self.array().map(usize::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.offset += N;
        self.bytes.read_exact(&mut bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.part.cut_short(self.offset, self.part.present_len()),
            _ => Error::io(&self.part.name, error),
        })?;
        Ok(bytes)
    }

    fn up_to(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len.min(4096));
        let read = self.bytes.by_ref().take(len as u64).read_to_end(&mut bytes);
        self.offset += read.map_err(|error| Error::io(&self.part.name, error))?;
        Ok(bytes)
    }

    fn damaged(&self, problem: String) -> Error {
        damaged(&self.part.name, problem)
    }
}
