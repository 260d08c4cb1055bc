//! Builds a tokenizer from a GGUF's metadata. Its ids are llama.cpp's.

use aho_corasick::{AhoCorasick, MatchKind};

use super::{
    byte_level,
    byte_pairs::BytePairs,
    markers,
    pre_tokenizer::{self, Alphabet, PreTokenizer},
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
/// ollama's list of all end tokens.
const ENDS: &str = "tokenizer.ggml.eos_token_ids";

pub(super) fn has_pre_tokenizer(metadata: &Metadata) -> bool {
    matches!(metadata.get(MODEL), Ok(Some("gpt2")))
}

/// `chosen` replaces the pre-tokenizer that the file names.
pub(super) fn read(metadata: &Metadata, chosen: Option<&'static PreTokenizer>) -> Result<Parts> {
    let file = &metadata.file;
    let pre = match metadata.required(MODEL)? {
        "llama" => None,
        "gpt2" => Some(chosen.map_or_else(|| named_pre_tokenizer(metadata), Ok)?),
        "gemma4" => Some(&pre_tokenizer::GEMMA4),
        other => {
            let problem =
                format!("the {other:?} tokenizer is not supported in GGUF; use the model's safetensors folder");
            return Err(Error::unsupported(file, problem));
        }
    };
    let mut tokens = tokens(metadata)?;
    let count = tokens.len();
    let checked = |key: &str, id: usize| match id < count {
        true => Ok(id as u32),
        false => Err(invalid(file, format!("{key} names token {id}, which is outside the vocabulary"))),
    };
    let id = |name: &str, customary: Option<u32>| {
        let key = format!("tokenizer.ggml.{name}_token_id");
        match metadata.get(&key)? {
            Some(id) => checked(&key, id).map(Some),
            // SentencePiece has customary ids, which old files leave out.
            None => Ok(customary.filter(|&id| pre.is_none() && (id as usize) < count)),
        }
    };
    let mut ends = Vec::from_iter([id("eos", Some(2))?, id("eot", None)?, id("eom", None)?].into_iter().flatten());
    for end in metadata.get::<Vec<usize>>(ENDS)?.unwrap_or_default() {
        ends.push(checked(ENDS, end)?);
    }
    let template = metadata.get::<&str>("tokenizer.chat_template")?;
    markers::promote(&mut tokens, &ends, template);
    vocabulary::check_limits(&tokens).map_err(|error| invalid(file, error))?;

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
    let alphabet = pre.map_or(Alphabet::Characters, |pre| pre.alphabet);
    let add_begin = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.is_none_or(|pre| pre.adds_begin));
    // Gemma 4 cannot do without its first token, though its earliest files say that it can.
    let is_gemma4 = pre.is_some_and(|pre| pre.alphabet == Alphabet::Characters);
    Ok(Parts {
        file: file.clone(),
        encoder: Box::new(GgufEncoder::new(metadata, &tokens, words)?),
        spell: match alphabet {
            Alphabet::Bytes => byte_level::spell,
            Alphabet::Characters => sentence_piece::spell,
        },
        begin: id("bos", Some(1))?,
        add_begin: add_begin || is_gemma4,
        ends,
        template: template.map(str::to_owned),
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
    Ok(spellings.into_iter().zip(kinds).map(|(spelling, kind)| Token::new(spelling, kind)).collect())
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
