//! Reads the tokenizer of a Hugging Face folder.

use std::{
    collections::{BTreeMap, HashSet},
    panic,
};

use serde_json::Value as Json;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizer,
};

use super::{
    byte_level, markers, sentence_piece, shield,
    tokenizer::{Encoder, Parts, invalid},
    vocabulary::{self, Kind, MAX_TOKENS, Token},
};
use crate::{Result, source::Folder};

const TOKENIZER: &str = "tokenizer.json";

pub(super) fn read(folder: &Folder) -> Result<Parts> {
    let file = folder.name_of(TOKENIZER);
    let text = folder.text(TOKENIZER)?.ok_or_else(|| folder.missing(TOKENIZER))?;
    // The library panics on some contradictions, such as a merge that is longer than every token.
    let parsed = panic::catch_unwind(|| text.parse()).unwrap_or_else(|_| Err("its parts do not agree".into()));
    let mut library: tokenizers::Tokenizer = parsed.map_err(|error| invalid(&file, error))?;
    let json = |name| folder.json::<Json>(name).map(Option::unwrap_or_default);
    let (settings, model, generation) =
        (json("tokenizer_config.json")?, json("config.json")?, json("generation_config.json")?);
    let mut tokens = complete(&mut library, &settings).map_err(|error| invalid(&file, error))?;

    // A token is its spelling, or an object that holds it.
    let named = |key: &str| library.token_to_id(settings[key].as_str().or(settings[key]["content"].as_str())?);
    // A model that also takes images has the settings of its text part one level down.
    let text_model = &model["text_config"];
    let begin = named("bos_token").or(ids(&model["bos_token_id"]).chain(ids(&text_model["bos_token_id"])).next());
    let mut ends = Vec::from_iter(["eos_token", "eot_token"].into_iter().filter_map(named));
    ends.extend([&model, text_model, &generation].into_iter().flat_map(|it| ids(&it["eos_token_id"])));
    let added_to_nothing = library.encode_fast("", true).map_err(|error| invalid(&file, error))?;
    let template = match folder.text("chat_template.jinja")?.or_else(|| template(&settings)) {
        None => template(&json("chat_template.json")?),
        found => found,
    };
    markers::promote(&mut tokens, &ends, template.as_deref());
    vocabulary::check_limits(&tokens).map_err(|error| invalid(&file, error))?;
    find_controls_first(&mut library, &tokens).map_err(|error| invalid(&file, error))?;
    let controls = tokens.iter().zip(0..).filter(|(token, _)| token.kind == Kind::Control).map(|(_, id)| id).collect();
    Ok(Parts {
        spell: if is_byte_level(library.get_decoder()) { byte_level::spell } else { sentence_piece::spell },
        add_begin: settings["add_bos_token"].as_bool().unwrap_or(added_to_nothing.get_ids().first().copied() == begin),
        ends,
        encoder: Box::new(FolderEncoder { library, controls }),
        begin,
        template,
        tokens,
        file,
    })
}

/// Adds what only the settings know, and lists all tokens by id.
fn complete(library: &mut tokenizers::Tokenizer, settings: &Json) -> tokenizers::Result<Vec<Token>> {
    library.with_truncation(None)?.with_padding(None);
    let listed: BTreeMap<u32, AddedToken> =
        serde_json::from_value(settings["added_tokens_decoder"].clone()).unwrap_or_default();
    let absent = Vec::from_iter(listed.into_values().filter(|it| library.token_to_id(&it.content).is_none()));
    library.add_tokens(absent)?;

    let (ids, added) = (library.get_vocab(true), library.get_added_tokens_decoder());
    let count = ids.values().max().map_or(0, |&last| last as usize + 1);
    if count > MAX_TOKENS {
        return Err(format!("it has {count} ids, over the limit of {MAX_TOKENS}").into());
    }
    let mut tokens = vec![Token::default(); count];
    for (spelling, id) in ids {
        tokens[id as usize] = match added.get(&id) {
            Some(token) => Token::new(&spelling, if token.special { Kind::Control } else { Kind::Added }),
            None => Token { spelling, kind: Kind::Ordinary },
        };
    }
    Ok(tokens)
}

/// Has the library find every control token, and before normalising. Afterwards it would find them in a user's
/// text, which is revealed by then.
fn find_controls_first(library: &mut tokenizers::Tokenizer, tokens: &[Token]) -> tokenizers::Result<()> {
    let mut added = library.get_added_tokens_decoder();
    let controls = tokens.iter().zip(0..).filter(|(token, _)| token.kind == Kind::Control);
    let missed = controls.filter_map(|(token, id)| match added.remove(&id) {
        Some(known) => known.normalized.then(|| known.normalized(false)),
        None => Some(AddedToken::from(token.spelling.as_str(), true)),
    });
    library.add_tokens(missed)?;
    Ok(())
}

/// One id, or a list of them.
fn ids(json: &Json) -> impl Iterator<Item = u32> {
    json.as_array()
        .map_or(std::slice::from_ref(json), Vec::as_slice)
        .iter()
        .filter_map(|id| id.as_u64()?.try_into().ok())
}

/// Settings hold one template, or a list of named ones.
fn template(settings: &Json) -> Option<String> {
    let json = &settings["chat_template"];
    let default = || json.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    json.as_str().or_else(default).map(str::to_owned)
}

fn is_byte_level(decoder: Option<&DecoderWrapper>) -> bool {
    match decoder {
        Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders().iter().any(|step| is_byte_level(Some(step))),
        other => matches!(other, Some(DecoderWrapper::ByteLevel(_))),
    }
}

struct FolderEncoder {
    library: tokenizers::Tokenizer,
    controls: HashSet<u32>,
}

impl FolderEncoder {
    /// A word that would merge into a control token is spelt out instead.
    fn encode_word(&self, word: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let model = self.library.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            // The token for unknown characters is a control token too, but the word does not spell it.
            if self.controls.contains(&token.id) && word.contains(&token.value) {
                for letter in token.value.chars() {
                    tokens.extend(model.tokenize(&letter.to_string())?.into_iter().filter(|it| it.id != token.id));
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

/// The library's own steps, but for the normaliser and the check on each word.
impl Encoder for FolderEncoder {
    fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut pieces = self.library.get_added_vocabulary().extract_and_normalize(Some(self), text);
        if let Some(pre_tokenizer) = self.library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.encode_word(word.get()))?;
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::None);
        Ok(pieces.into_iter().flat_map(|(_, _, tokens)| tokens).flatten().map(|token| token.id).collect())
    }
}

impl Normalizer for FolderEncoder {
    fn normalize(&self, text: &mut NormalizedString) -> tokenizers::Result<()> {
        let revealed = Vec::from_iter(shield::reveal(text.get()).map(|(letter, count)| (letter, 1 - count as isize)));
        if revealed.iter().any(|&(_, removed)| removed != 0) {
            text.transform(revealed, 0);
        }
        self.library.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }
}
