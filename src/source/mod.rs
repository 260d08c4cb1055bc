//! Where a model's bytes come from.

mod disk;
mod folder;
#[cfg(feature = "hub")]
pub mod hub;
pub(crate) mod impostor;
mod part;
mod plain_text;

use std::{
    fs::File,
    io::{Read, Seek},
    path::{Path, PathBuf},
};

pub(crate) use folder::Folder;
pub use folder::SETTINGS_FILES;
pub(crate) use part::{Bytes, Part};
pub use plain_text::{NotText, decode_text};

use crate::{Result, error::require, host::HostRegion};

/// Where a model's bytes come from. A path converts into one.
///
/// Only a path can name a safetensors folder; every other source holds GGUF.
pub struct Source(Origin);

opaque_debug!(Source);

enum Origin {
    Path(PathBuf),
    FileRange {
        file: File,
        offset: u64,
        len: u64,
    },
    Memory(HostRegion),
    Seekable(Box<dyn part::ReadSeek>),
    Stream(Box<dyn Read + Send>),
    Split(Vec<Source>),
    #[cfg(feature = "hub")]
    Opened(Opened),
}

/// A source whose files have been found and opened.
pub(crate) enum Opened {
    Gguf(Vec<Part>),
    Safetensors(Folder),
}

impl Source {
    /// A GGUF file, any one part of a split GGUF, or a folder with one GGUF model or with
    /// Hugging Face safetensors.
    pub fn path(path: impl Into<PathBuf>) -> Self {
        Self(Origin::Path(path.into()))
    }

    /// Bytes in memory, at any address: a `Vec<u8>`, an `Arc<[u8]>`, a `&'static [u8]`, a mapping.
    ///
    /// They are used in place, and dropped as soon as no weight needs them.
    pub fn memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Origin::Memory(HostRegion::from_bytes(bytes)))
    }

    /// `len` bytes at any `offset` of an open file, as inside an application bundle.
    pub fn file_range(file: File, offset: u64, len: u64) -> Self {
        Self(Origin::FileRange { file, offset, len })
    }

    /// A reader that can seek. The model starts at its current position.
    pub fn seekable(reader: impl Read + Seek + Send + 'static) -> Self {
        Self(Origin::Seekable(Box::new(reader)))
    }

    /// A reader that is read once, from front to back.
    pub fn stream(reader: impl Read + Send + 'static) -> Self {
        Self(Origin::Stream(Box::new(reader)))
    }

    /// The parts of a split GGUF, in any order and of any kinds.
    pub fn split(parts: impl IntoIterator<Item = Self>) -> Self {
        Self(Origin::Split(parts.into_iter().collect()))
    }

    pub(crate) fn open(self) -> Result<Opened> {
        match self.0 {
            Origin::Path(path) => disk::open(&path),
            #[cfg(feature = "hub")]
            Origin::Opened(opened) => Ok(opened),
            _ => self.into_parts("the model").map(Opened::Gguf),
        }
    }

    fn into_parts(self, name: &str) -> Result<Vec<Part>> {
        let part = match self.0 {
            Origin::Path(path) => Part::open(&path)?,
            Origin::FileRange { file, offset, len } => Part::file_range(file, offset as usize, len as usize)?,
            Origin::Memory(region) => Part::memory(format!("{name} in memory"), region),
            Origin::Seekable(reader) => Part::seekable(format!("{name} from a reader"), reader)?,
            Origin::Stream(reader) => Part::stream(format!("{name} from a stream"), reader),
            #[cfg(feature = "hub")]
            Origin::Opened(_) => {
                return Err(crate::Error::invalid_input("a preview is a whole model, and no part of one"));
            }
            Origin::Split(sources) => {
                require!(!sources.is_empty(), "a split source needs at least one part");
                let mut parts = Vec::new();
                for (index, source) in sources.into_iter().enumerate() {
                    parts.extend(source.into_parts(&format!("part {}", index + 1))?);
                }
                return Ok(parts);
            }
        };
        Ok(vec![part])
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Self {
        Self::path(path.as_ref())
    }
}
