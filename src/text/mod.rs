//! Text to tokens and back: the model's tokenizer and its chat template.

mod byte_level;
mod chat;
mod from_folder;
mod from_gguf;
mod tokenizer;
mod utf8;

use std::sync::OnceLock;

pub use chat::Message;
pub use tokenizer::Tokenizer;
pub(crate) use utf8::Utf8Stream;

use crate::{Result, format::Metadata, source::Folder};

/// Building a tokenizer takes as long as loading a small model, and not every use needs one.
pub(crate) struct LazyTokenizer {
    metadata: Metadata,
    folder: Option<Folder>,
    built: OnceLock<Tokenizer>,
}

impl LazyTokenizer {
    pub fn new(metadata: Metadata, folder: Option<Folder>) -> Self {
        Self { metadata, folder, built: OnceLock::new() }
    }

    pub fn get(&self) -> Result<&Tokenizer> {
        if let Some(tokenizer) = self.built.get() {
            return Ok(tokenizer);
        }
        let _span = tracing::info_span!("build tokenizer").entered();
        let parts = self.folder.as_ref().map_or_else(|| from_gguf::read(&self.metadata), from_folder::read)?;
        let tokenizer = Tokenizer::new(parts)?;
        Ok(self.built.get_or_init(|| tokenizer))
    }
}
