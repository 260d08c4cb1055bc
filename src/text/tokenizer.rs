//! A model's tokenizer, whichever file it came from.

use std::collections::BTreeSet;

use tokenizers::{
    AddedToken, NormalizerWrapper,
    normalizers::{Replace, Sequence},
};

use super::chat::{ChatTemplate, Message};
use crate::{Error, Result};

/// Put inside a control token's spelling in a user's text, so that it is not recognised, and removed
/// again by the normaliser. Unicode reserves these characters for such internal uses.
const BREAKER: &str = "\u{fdd0}\u{fdef}\u{fdd1}";

/// Control tokens that end a turn, in models whose files do not say so.
const END_OF_TURN: &[&str] =
    &["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"];

/// What the files say about a tokenizer.
pub(super) struct Parts {
    pub file: String,
    pub encoder: tokenizers::Tokenizer,
    /// The bytes of an ordinary token, from its spelling.
    pub spell: fn(&str) -> Vec<u8>,
    pub begin: Option<u32>,
    /// Whether plain text starts with `begin`.
    pub add_begin: bool,
    /// The first is the one that templates call `eos_token`.
    pub ends: Vec<u32>,
    pub template: Option<String>,
}

/// Turns text into a model's tokens, and back.
pub struct Tokenizer {
    file: String,
    encoder: tokenizers::Tokenizer,
    /// By token. Empty for a control token.
    bytes: Vec<Vec<u8>>,
    controls: Vec<String>,
    begin: Option<u32>,
    ends: BTreeSet<u32>,
    template: Option<ChatTemplate>,
}

impl Tokenizer {
    pub(super) fn new(parts: Parts) -> Result<Self> {
        let Parts { file, mut encoder, spell, begin, add_begin, ends, template } = parts;
        let invalid = |error| invalid(&file, error);
        let added = encoder.get_added_tokens_decoder();
        let controls = Vec::from_iter(added.values().filter(|token| token.special).cloned());
        let remove: NormalizerWrapper = Replace::new(BREAKER, "").map_err(invalid)?.into();
        let normalizers = [remove].into_iter().chain(encoder.get_normalizer().cloned()).collect();
        encoder.with_normalizer(Some(Sequence::new(normalizers))).map_err(invalid)?;
        // A token that is matched after normalising would be matched through the breaker.
        let late = controls
            .iter()
            .filter(|token| token.normalized)
            .map(|token| AddedToken { normalized: false, ..token.clone() });
        encoder.add_special_tokens(late).map_err(invalid)?;
        encoder.with_truncation(None).map_err(invalid)?.with_padding(None);

        let bytes = (0..encoder.get_vocab_size(true) as u32).map(|id| match added.get(&id) {
            Some(token) if token.special => Vec::new(),
            Some(token) => token.content.clone().into_bytes(),
            None => encoder.id_to_token(id).as_deref().map(spell).unwrap_or_default(),
        });
        let spelling = |id: Option<&u32>| id.and_then(|&id| encoder.id_to_token(id)).unwrap_or_default();
        let template =
            template.map(|source| ChatTemplate::new(source, spelling(begin.as_ref()), spelling(ends.first())));
        let by_name = added.iter().filter(|(_, token)| END_OF_TURN.contains(&&*token.content)).map(|(&id, _)| id);
        Ok(Self {
            bytes: bytes.collect(),
            ends: ends.iter().copied().chain(by_name).collect(),
            controls: controls.into_iter().map(|token| token.content).collect(),
            begin: begin.filter(|_| add_begin),
            template,
            encoder,
            file,
        })
    }

    /// The tokens of plain text. None is added, and none is a control token, whatever the text spells.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_marked_up(&self.defuse(text))
    }

    /// The tokens of a text to continue. The spellings of control tokens are recognised, and the
    /// beginning-of-text token comes first if the model expects it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode_marked_up(text)?;
        Ok(self.begin.filter(|begin| tokens.first() != Some(begin)).into_iter().chain(tokens).collect())
    }

    /// A conversation in the model's chat template, up to where the assistant's next reply begins.
    /// Nothing in a message becomes a control token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let missing =
            || Error::unsupported(&self.file, "this model has no chat template; use --raw to continue plain text");
        let defused = messages.iter().map(|it| Message::new(self.defuse(&it.role), self.defuse(&it.content)));
        let text = self.template.as_ref().ok_or_else(missing)?.render(&Vec::from_iter(defused));
        self.encode_prompt(
            &text.map_err(|error| Error::unsupported(&self.file, format!("the chat template failed: {error}")))?,
        )
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(|&token| self.bytes(token)).copied()))
            .into_owned()
    }

    /// Whether the model ends its text, or its turn, with this token.
    pub fn ends_text(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// A model may have more logits than its vocabulary has tokens. Those have no text.
    pub(crate) fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], Vec::as_slice)
    }

    fn encode_marked_up(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.encoder.encode_fast(text, false).map_err(|error| invalid(&self.file, error))?;
        Ok(encoding.get_ids().to_vec())
    }

    fn defuse(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for control in &self.controls {
            let (first, rest) = control.split_at(control.chars().next().map_or(0, char::len_utf8));
            if !rest.is_empty() && text.contains(control) {
                text = text.replace(control, &format!("{first}{BREAKER}{rest}"));
            }
        }
        text
    }
}

pub(super) fn invalid(file: &str, error: impl std::fmt::Display) -> Error {
    Error::invalid_model(file, format!("the tokenizer is not valid ({error}); download or convert the model again"))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.bytes.len())
    }
}
