//! Reads the tokenizer of a Hugging Face folder.

use serde_json::Value as Json;
use tokenizers::DecoderWrapper;

use super::{
    byte_level,
    tokenizer::{Parts, invalid},
};
use crate::{Result, source::Folder};

const TOKENIZER: &str = "tokenizer.json";

pub(super) fn read(folder: &Folder) -> Result<Parts> {
    let file = folder.name_of(TOKENIZER);
    let text = folder.text(TOKENIZER)?.ok_or_else(|| folder.missing(TOKENIZER))?;
    let encoder: tokenizers::Tokenizer = text.parse().map_err(|error| invalid(&file, error))?;
    let json = |name| folder.json::<Json>(name).map(Option::unwrap_or_default);
    let (settings, model, generation) =
        (json("tokenizer_config.json")?, json("config.json")?, json("generation_config.json")?);

    // A token is its spelling, or an object that holds it.
    let named = |key: &str| encoder.token_to_id(settings[key].as_str().or(settings[key]["content"].as_str())?);
    let begin = named("bos_token").or(ids(&model["bos_token_id"]).next());
    let ends =
        named("eos_token").into_iter().chain(ids(&model["eos_token_id"])).chain(ids(&generation["eos_token_id"]));
    let added_to_nothing = encoder.encode_fast("", true).map_err(|error| invalid(&file, error))?;
    let template = folder.text("chat_template.jinja")?.or_else(|| template(&settings["chat_template"]));
    Ok(Parts {
        spell: if is_byte_level(encoder.get_decoder()) { byte_level::decode } else { sentence_piece },
        add_begin: settings["add_bos_token"].as_bool().unwrap_or(added_to_nothing.get_ids().first().copied() == begin),
        ends: ends.collect(),
        begin,
        template,
        encoder,
        file,
    })
}

/// One id, or a list of them.
fn ids(json: &Json) -> impl Iterator<Item = u32> {
    json.as_array()
        .map_or(std::slice::from_ref(json), Vec::as_slice)
        .iter()
        .filter_map(|id| id.as_u64()?.try_into().ok())
}

/// One template, or a list of named ones.
fn template(json: &Json) -> Option<String> {
    let default = || json.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    json.as_str().or_else(default).map(str::to_owned)
}

fn is_byte_level(decoder: Option<&DecoderWrapper>) -> bool {
    match decoder {
        Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders().iter().any(|step| is_byte_level(Some(step))),
        other => matches!(other, Some(DecoderWrapper::ByteLevel(_))),
    }
}

/// SentencePiece writes a space as `▁`, and a lone byte as `<0x0A>`.
fn sentence_piece(token: &str) -> Vec<u8> {
    let byte = token.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
    byte.map_or_else(|| token.replace('▁', " ").into_bytes(), |byte| vec![byte])
}
