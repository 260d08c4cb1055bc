//! A model's tokenizer, whichever file it came from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use super::{
    LazyTokenizer,
    chat::OwnTemplate,
    grammar::GrammarCompiler,
    markers,
    pre_tokenizer::PreTokenizer,
    shield::{self, Shield},
    vocabulary::{Kind, Token},
    windows,
};
use crate::{
    Error, Result, Source,
    error::require,
    units::{MIB, Size},
};

pub(super) trait Encoder: Send + Sync {
    /// Finds the markers in `text`, and encodes the rest as [`shield::reveal`] gives it.
    fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>>;
}

/// What the files say about a tokenizer.
pub(super) struct Parts {
    pub file: String,
    pub encoder: Box<dyn Encoder>,
    /// By id.
    pub tokens: Vec<Token>,
    /// The bytes of a token that has text.
    pub spell: fn(&Token) -> Vec<u8>,
    pub begin: Option<u32>,
    /// Whether plain text starts with `begin`.
    pub add_begin: bool,
    /// The first is the one that templates call `eos_token`.
    pub ends: Vec<u32>,
    pub template: Option<String>,
}

/// Turns text into a model's tokens, and back.
pub struct Tokenizer {
    pub(super) file: String,
    encoder: Box<dyn Encoder>,
    pub(super) shield: Shield,
    /// By token. Empty for a control token.
    pub(super) bytes: Vec<Vec<u8>>,
    /// The spellings of the control tokens.
    pub(super) controls: BTreeMap<u32, String>,
    /// Whether encoding puts a space before the text.
    space_prefix: bool,
    begin: Option<u32>,
    pub(super) ends: BTreeSet<u32>,
    pub(super) template: OwnTemplate,
    pub(super) grammars: OnceLock<Result<GrammarCompiler, String>>,
}

impl Tokenizer {
    /// The longest text that is encoded.
    pub const MAX_TEXT_BYTES: usize = 256 * MIB;

    /// Reads a model's tokenizer alone, whatever its architecture and tensors, or if it has none.
    pub fn open(source: impl Into<Source>) -> Result<Self> {
        Self::open_with(source, None)
    }

    /// For `pre_tokenizer`, see [`ModelFile::set_pre_tokenizer`](crate::ModelFile::set_pre_tokenizer).
    pub(crate) fn open_with(source: impl Into<Source>, pre_tokenizer: Option<&str>) -> Result<Self> {
        let mut lazy = LazyTokenizer::open(source.into())?;
        pre_tokenizer.map_or(Ok(()), |name| lazy.set_pre_tokenizer(name))?;
        lazy.build()
    }

    /// The names of the pre-tokenizers that a GGUF can have.
    pub fn pre_tokenizers() -> impl Iterator<Item = &'static str> {
        PreTokenizer::names()
    }

    pub(super) fn new(parts: Parts) -> Result<Self> {
        let Parts { file, encoder, tokens, spell, begin, add_begin, ends, template } = parts;
        let has_text = |token: &Token| matches!(token.kind, Kind::Ordinary | Kind::Added);
        let spelling = |id: Option<&u32>| Some(tokens.get(*id? as usize)?.spelling.clone());
        let [bos_token, eos_token] = [begin.as_ref(), ends.first()].map(|id| spelling(id).unwrap_or_default());
        let controls = tokens.iter().zip(0..).filter(|(token, _)| token.kind == Kind::Control);
        let mut it = Self {
            controls: controls.map(|(token, id)| (id, token.spelling.clone())).collect(),
            shield: Shield::new(&tokens).map_err(|error| invalid(&file, error))?,
            bytes: tokens.iter().map(|token| if has_text(token) { spell(token) } else { Vec::new() }).collect(),
            space_prefix: false,
            begin: begin.filter(|_| add_begin),
            ends: markers::ends(&tokens, &ends),
            template: OwnTemplate::new(template, bos_token, eos_token),
            grammars: OnceLock::new(),
            encoder,
            file,
        };
        // A folder can ask for the space in three different places, so it is simplest to try.
        it.space_prefix = it.decode(&it.encode("a")?) == " a";
        Ok(it)
    }

    /// The tokens of plain text. None is added, and none is a control token, whatever the text spells.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_shielded(&self.shield.hide(within_limit(text)?))
    }

    /// The tokens of text in which the spellings of control tokens are recognised. None is added.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_shielded(&shield::hide_nothing(within_limit(text)?))
    }

    /// The tokens of a text to continue. The spellings of control tokens are recognised, and the
    /// beginning-of-text token comes first if the model expects it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with_controls(text).map(|tokens| self.begun(tokens))
    }

    /// The text of `tokens`, without control tokens, and without the space that SentencePiece puts first.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| self.bytes(token)).copied());
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.space_prefix).unwrap_or(&bytes)).into_owned()
    }

    /// The token that the model expects before any text, if it expects one.
    pub fn begin_token(&self) -> Option<u32> {
        self.begin
    }

    /// Whether the model ends its text, or its turn, with this token.
    pub fn ends_text(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// A model may have more logits than its vocabulary has tokens. Those have no text.
    pub(crate) fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// Whether each token that both have stands for the same text.
    pub(crate) fn spells_like(&self, other: &Self) -> bool {
        // One may have a control token where the other has padding.
        self.bytes.iter().zip(&other.bytes).all(|(ours, theirs)| ours == theirs || ours.is_empty() || theirs.is_empty())
    }

    pub(crate) fn control_spelling(&self, token: u32) -> Option<&str> {
        self.controls.get(&token).map(String::as_str)
    }

    pub(super) fn encode_shielded(&self, text: &str) -> Result<Vec<u32>> {
        windows::encode(&*self.encoder, text).map_err(|error| invalid(&self.file, error))
    }

    /// Many templates write the first token themselves.
    pub(super) fn begun(&self, tokens: Vec<u32>) -> Vec<u32> {
        self.begin.filter(|begin| tokens.first() != Some(begin)).into_iter().chain(tokens).collect()
    }
}

fn within_limit(text: &str) -> Result<&str> {
    let limit = Tokenizer::MAX_TEXT_BYTES;
    require!(text.len() <= limit, "the text is too long: it is over the limit of {}; shorten it", Size(limit));
    Ok(text)
}

pub(super) fn invalid(file: &str, error: impl std::fmt::Display) -> Error {
    Error::invalid_model(file, format!("the tokenizer is not valid ({error}); download or convert the model again"))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.bytes.len())
    }
}
