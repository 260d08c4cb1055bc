//! Builds a tokenizer from a GGUF's metadata. Its ids are llama.cpp's.

use aho_corasick::{AhoCorasick, MatchKind};

use super::{
    byte_level,
    byte_pairs::BytePairs,
    pre_tokenizer::{self, PreTokenizer},
    sentence_piece::{self, SentencePiece},
    shield,
    tokenizer::{Encoder, Parts, invalid},
    vocabulary::{self, Kind, Token},
};
use crate::{
    Error, Result,
    format::{FromValue, Metadata},
};

const MODEL: &str = "tokenizer.ggml.model";

pub(super) fn has_pre_tokenizer(metadata: &Metadata) -> bool {
    matches!(metadata.get(MODEL), Ok(Some("gpt2")))
}

/// `chosen` replaces the pre-tokenizer that the file names.
pub(super) fn read(metadata: &Metadata, chosen: Option<&'static PreTokenizer>) -> Result<Parts> {
    let file = &metadata.file;
    let pre = match metadata.required(MODEL)? {
        "llama" => None,
        "gpt2" => Some(chosen.map_or_else(|| named_pre_tokenizer(metadata), Ok)?),
        other => {
            let problem =
                format!("the {other:?} tokenizer is not supported in GGUF; use the model's safetensors folder");
            return Err(Error::unsupported(file, problem));
        }
    };
    let tokens = tokens(metadata)?;
    // SentencePiece has customary ids, which old files leave out.
    let id = |name: &str, customary: Option<usize>| match metadata.get(&format!("tokenizer.ggml.{name}_token_id"))? {
        Some(id) if id >= tokens.len() => {
            Err(invalid(file, format!("the {name} token {id} is outside the vocabulary")))
        }
        id => Ok(id.or(customary.filter(|&id| pre.is_none() && id < tokens.len())).map(|id| id as u32)),
    };
    let words = match pre {
        Some(pre) => {
            let pairs: Vec<&str> = metadata.required("tokenizer.ggml.merges")?;
            Words::BytePairs(BytePairs::new(&tokens, &pairs, pre).map_err(|error| invalid(file, error))?)
        }
        None => {
            let scores = for_each_token(metadata, "tokenizer.ggml.scores", tokens.len(), 0.0)?;
            let space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
            Words::SentencePiece(SentencePiece::new(&tokens, &scores, id("unknown", Some(0))?, space_prefix))
        }
    };
    Ok(Parts {
        file: file.clone(),
        encoder: Box::new(GgufEncoder::new(metadata, &tokens, words)?),
        spell: if pre.is_some() { byte_level::spell } else { sentence_piece::spell },
        begin: id("bos", Some(1))?,
        add_begin: metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.is_none_or(|pre| pre.whole_words)),
        ends: [id("eos", Some(2))?, id("eot", None)?, id("eom", None)?].into_iter().flatten().collect(),
        template: metadata.get::<&str>("tokenizer.chat_template")?.map(str::to_owned),
        tokens,
    })
}

fn named_pre_tokenizer(metadata: &Metadata) -> Result<&'static PreTokenizer> {
    let remedy = || format!("choose the model's own pre-tokenizer: {}", PreTokenizer::families());
    match metadata.get("tokenizer.ggml.pre")?.unwrap_or("") {
        "" => {
            tracing::warn!("{} names no pre-tokenizer, and the default may suit it badly; {}", metadata.file, remedy());
            Ok(&pre_tokenizer::DEFAULT)
        }
        name => PreTokenizer::named(name).ok_or_else(|| {
            Error::unsupported(&metadata.file, format!("the pre-tokenizer {name:?} is unknown; {}", remedy()))
        }),
    }
}

fn tokens(metadata: &Metadata) -> Result<Vec<Token>> {
    let spellings: Vec<&str> = metadata.required("tokenizer.ggml.tokens")?;
    let types = for_each_token(metadata, "tokenizer.ggml.token_type", spellings.len(), 1i64)?;
    let kinds = types.into_iter().map(|number| match number {
        2 | 3 => Kind::Control,
        4 => Kind::Added,
        5 => Kind::Unused,
        _ => Kind::Ordinary,
    });
    let mut tokens =
        Vec::from_iter(spellings.into_iter().zip(kinds).map(|(spelling, kind)| Token::new(spelling, kind)));
    // Old files leave `</s>` unmarked. But where it ends neither the text nor a turn, it is an HTML tag.
    if let Some(id) = tokens.iter().position(|token| token.spelling == "</s>" && token.kind == Kind::Ordinary) {
        let ends_text = metadata.get("tokenizer.ggml.eos_token_id")?.unwrap_or(2) == id;
        if ends_text || metadata.get::<&str>("tokenizer.chat_template")?.is_some_and(|it| it.contains("</s>")) {
            tokens[id].kind = Kind::Control;
        }
    }
    vocabulary::check_limits(&tokens).map_err(|error| invalid(&metadata.file, error))?;
    Ok(tokens)
}

fn for_each_token<'a, T: FromValue<'a> + Clone>(
    metadata: &'a Metadata,
    key: &str,
    count: usize,
    default: T,
) -> Result<Vec<T>> {
    let list = metadata.get(key)?.unwrap_or_else(|| vec![default; count]);
    if list.len() < count {
        return Err(invalid(&metadata.file, format!("{key} has {} entries for {count} tokens", list.len())));
    }
    Ok(list)
}

/// Encodes the text between markers.
enum Words {
    BytePairs(BytePairs),
    SentencePiece(SentencePiece),
}

struct Marker {
    token: u32,
    eats_spaces: bool,
}

struct GgufEncoder {
    finder: AhoCorasick,
    /// By pattern of `finder`.
    markers: Vec<Marker>,
    words: Words,
}

impl GgufEncoder {
    fn new(metadata: &Metadata, tokens: &[Token], words: Words) -> Result<Self> {
        // Phi-3 was trained with no white space after its markers. GGUF has no key for that.
        let name = metadata.get::<&str>("general.name").ok().flatten().unwrap_or("").to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let eats_spaces = |token: &Token| is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&&*token.spelling);
        let markers = || tokens.iter().zip(0..).filter(|(token, _)| token.is_marker());
        let finder = vocabulary::finder(markers().map(|(token, _)| &token.spelling), MatchKind::LeftmostLongest);
        Ok(Self {
            finder: finder.map_err(|error| invalid(&metadata.file, error))?,
            markers: markers().map(|(it, token)| Marker { token, eats_spaces: eats_spaces(it) }).collect(),
            words,
        })
    }

    fn encode_words(&self, text: &str, tokens: &mut Vec<u32>) {
        let text = String::from_iter(shield::reveal(text).map(|(letter, _)| letter));
        match &self.words {
            _ if text.is_empty() => {}
            Words::BytePairs(it) => it.encode(&text, tokens),
            Words::SentencePiece(it) => it.encode(&text, tokens),
        }
    }
}

impl Encoder for GgufEncoder {
    fn encode(&self, mut text: &str) -> tokenizers::Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while let Some(found) = self.finder.find(text) {
            let marker = &self.markers[found.pattern().as_usize()];
            self.encode_words(&text[..found.start()], &mut tokens);
            tokens.push(marker.token);
            text = text[found.end()..].trim_start_matches(|it| marker.eats_spaces && matches!(it, ' ' | '\t'..='\r'));
        }
        self.encode_words(text, &mut tokens);
        Ok(tokens)
    }
}
