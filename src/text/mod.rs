//! Text to tokens and back: the model's tokenizer and its chat template.

mod byte_level;
mod byte_pairs;
mod chat;
mod decoder;
mod from_folder;
mod from_gguf;
mod grammar;
mod markers;
mod merge;
mod pre_tokenizer;
mod sentence_piece;
mod shield;
mod stops;
mod template;
mod tokenizer;
mod utf8;
mod vocabulary;
mod windows;

use std::sync::OnceLock;

pub(crate) use chat::is_markup;
pub use chat::{ChatOptions, ChatPrompt, Message, ReplyParser, ReplyPart, Tool, ToolCall, ToolChoice};
pub use decoder::{ControlTokens, Decoder};
pub(crate) use grammar::GrammarState;
pub use grammar::{Constraint, Grammar};
use pre_tokenizer::PreTokenizer;
pub(crate) use stops::StopStrings;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
pub use vocabulary::REASONING_MARKERS;

use crate::{
    Error, Result, Source,
    error::require,
    format::{self, Metadata},
    source::{Folder, Opened},
};

/// Building a tokenizer takes as long as loading a small model, and not every use needs one.
pub(crate) struct LazyTokenizer {
    origin: Origin,
    built: OnceLock<Tokenizer>,
}

enum Origin {
    Gguf { metadata: Metadata, chosen: Option<&'static PreTokenizer> },
    Folder(Folder),
}

impl LazyTokenizer {
    pub fn new(metadata: Metadata, folder: Option<Folder>) -> Self {
        Self { origin: folder.map_or(Origin::Gguf { metadata, chosen: None }, Origin::Folder), built: OnceLock::new() }
    }

    /// Looks at neither the architecture nor the tensors.
    fn open(source: Source) -> Result<Self> {
        Ok(match source.open()? {
            Opened::Gguf(parts) => Self::new(format::gguf::list(&parts)?.0, None),
            Opened::Safetensors(folder) => Self { origin: Origin::Folder(folder), built: OnceLock::new() },
        })
    }

    pub fn set_pre_tokenizer(&mut self, name: &str) -> Result<()> {
        let pre = PreTokenizer::named(name);
        require!(pre.is_some(), "the pre-tokenizer {name:?} is unknown; choose one of {}", PreTokenizer::families());
        match &mut self.origin {
            Origin::Gguf { metadata, chosen } if from_gguf::has_pre_tokenizer(metadata) => *chosen = pre,
            _ => {
                let problem =
                    "choosing the pre-tokenizer is only for a GGUF with a byte-level vocabulary; leave it out";
                return Err(Error::invalid_input(problem));
            }
        }
        self.built.take();
        Ok(())
    }

    pub fn get(&self) -> Result<&Tokenizer> {
        if let Some(tokenizer) = self.built.get() {
            return Ok(tokenizer);
        }
        let tokenizer = self.build()?;
        Ok(self.built.get_or_init(|| tokenizer))
    }

    fn build(&self) -> Result<Tokenizer> {
        let _span = tracing::info_span!("build tokenizer").entered();
        Tokenizer::new(match &self.origin {
            Origin::Gguf { metadata, chosen } => from_gguf::read(metadata, *chosen)?,
            Origin::Folder(folder) => from_folder::read(folder)?,
        })
    }
}
