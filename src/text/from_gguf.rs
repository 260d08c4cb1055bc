//! Builds a byte-level BPE tokenizer from a GGUF's metadata.

use tokenizers::{
    AddedToken, PreTokenizerWrapper, SplitDelimiterBehavior,
    models::bpe::{BPE, Vocab},
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

use super::{
    byte_level,
    tokenizer::{Parts, invalid},
};
use crate::{Error, Result, format::Metadata};

// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// How text is cut into words before merging. A GGUF only names it.
struct PreTokenizer {
    names: &'static [&'static str],
    /// Each cuts the pieces of the one before.
    patterns: &'static [&'static str],
    /// Whether a word that is a token skips the merges. These families also begin with their token.
    whole_words: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

const PRE_TOKENIZERS: &[PreTokenizer] = &[
    PreTokenizer { names: &["gpt-2", "phi-2", "mpt", "olmo"], patterns: &[GPT2], whole_words: false },
    PreTokenizer {
        names: &["smollm", "refact", "starcoder", "command-r"],
        patterns: &[r"\p{N}", GPT2],
        whole_words: false,
    },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        patterns: &[
            r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        whole_words: true,
    },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        patterns: &[
            r"'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
        whole_words: false,
    },
];

pub(super) fn read(metadata: &Metadata) -> Result<Parts> {
    let file = &metadata.file;
    let model: &str = metadata.required("tokenizer.ggml.model")?;
    if model != "gpt2" {
        let problem = format!("the {model:?} tokenizer is not supported in GGUF; use the model's safetensors folder");
        return Err(Error::unsupported(file, problem));
    }
    let pre = pre_tokenizer(metadata)?;
    let tokens: Vec<&str> = metadata.required("tokenizer.ggml.tokens")?;
    let types: Vec<i64> = metadata.get("tokenizer.ggml.token_type")?.unwrap_or_default();
    let merges: Vec<&str> = metadata.required("tokenizer.ggml.merges")?;
    let merges = merges.into_iter().map(|merge| {
        let (left, right) =
            merge.split_once(' ').ok_or_else(|| invalid(file, format!("the merge {merge:?} is not a pair")))?;
        Ok((left.to_owned(), right.to_owned()))
    });
    let vocabulary: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
    let bpe =
        BPE::builder().vocab_and_merges(vocabulary, merges.collect::<Result<_>>()?).ignore_merges(pre.whole_words);

    let build = || -> tokenizers::Result<_> {
        let mut encoder = tokenizers::Tokenizer::new(bpe.build()?);
        let split =
            |&pattern: &&str| Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
        let mut steps =
            pre.patterns.iter().map(|it| split(it).map(PreTokenizerWrapper::from)).collect::<Result<Vec<_>, _>>()?;
        steps.push(ByteLevel::new(false, false, false).into());
        encoder.with_pre_tokenizer(Some(Sequence::new(steps)));
        let added = tokens.iter().zip(&types).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        encoder.add_tokens(added.map(|(&token, &kind)| AddedToken::from(token, kind != USER_DEFINED)))?;
        Ok(encoder)
    };
    let id = |name: &str| match metadata.get::<usize>(&format!("tokenizer.ggml.{name}_token_id"))? {
        Some(id) if id >= tokens.len() => {
            Err(invalid(file, format!("the {name} token {id} is outside the vocabulary")))
        }
        id => Ok(id.map(|id| id as u32)),
    };
    Ok(Parts {
        file: file.clone(),
        encoder: build().map_err(|error| invalid(file, error))?,
        spell: byte_level::decode,
        begin: id("bos")?,
        add_begin: metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.whole_words),
        ends: [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect(),
        template: metadata.get::<&str>("tokenizer.chat_template")?.map(str::to_owned),
    })
}

fn pre_tokenizer(metadata: &Metadata) -> Result<&'static PreTokenizer> {
    let name: &str = metadata.required("tokenizer.ggml.pre")?;
    PRE_TOKENIZERS.iter().find(|pre| pre.names.contains(&name)).ok_or_else(|| {
        let known = Vec::from_iter(PRE_TOKENIZERS.iter().map(|pre| pre.names[0])).join(", ");
        let problem = format!("the pre-tokenizer {name:?} is not one of {known}; use the model's safetensors folder");
        Error::unsupported(&metadata.file, problem)
    })
}
