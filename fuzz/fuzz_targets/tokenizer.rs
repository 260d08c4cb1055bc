//! A vocabulary, a template and a text, put into a sound GGUF so that every input reaches the builder.
//!
//! An input is six sections with form feeds between them: the kind of vocabulary, the pre-tokenizer,
//! the tokens, the merges, the template and the text. A token's line is its type, its score and its
//! spelling, the first two of one character each.

#![no_main]

use vkinfer::{Message, Source, Tokenizer};

// GGUF's numbers for the types of settings.
const U32: u32 = 4;
const F32: u32 = 6;
const TEXT: u32 = 8;
const LIST: u32 = 9;

const CONTROL: u32 = 3;

fn text(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

fn list(kind: u32, entries: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let entries = Vec::from_iter(entries);
    [&kind.to_le_bytes()[..], &entries.len().to_le_bytes(), &entries.concat()].concat()
}

fn token(line: &str) -> Option<(u32, f32, &str)> {
    let mut letters = line.chars();
    Some((u32::from(letters.next()?) % 8, u32::from(letters.next()?) as f32, letters.as_str()))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = String::from_utf8_lossy(bytes);
    let &[model, pre, tokens, merges, template, sample] = &Vec::from_iter(input.splitn(6, '\x0c'))[..] else { return };
    let tokens = Vec::from_iter(tokens.lines().filter_map(token));
    let settings = [
        ("ggml.model", TEXT, text(model)),
        ("ggml.pre", TEXT, text(pre)),
        ("ggml.token_type", LIST, list(U32, tokens.iter().map(|it| it.0.to_le_bytes().into()))),
        ("ggml.scores", LIST, list(F32, tokens.iter().map(|it| it.1.to_le_bytes().into()))),
        ("ggml.tokens", LIST, list(TEXT, tokens.iter().map(|it| text(it.2)))),
        ("ggml.merges", LIST, list(TEXT, merges.lines().map(text))),
        ("chat_template", TEXT, text(template)),
    ];
    let mut gguf = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &settings.len().to_le_bytes()].concat();
    for (key, kind, value) in settings {
        gguf.extend([text(&format!("tokenizer.{key}")), kind.to_le_bytes().into(), value].concat());
    }
    let Ok(tokenizer) = Tokenizer::open(Source::memory(gguf)) else { return };

    tokenizer.decode(&tokenizer.encode_prompt(sample).unwrap());
    if !template.is_empty() {
        let _ = tokenizer.encode_chat(&[Message::system(sample), Message::user(sample)]);
    }
    // Token 0 stands for what SentencePiece cannot spell. The shield's own characters can spell a marker.
    let is_exempt =
        |token: u32| token == 0 || tokens[token as usize].2.contains(|it| matches!(it, '\u{fde0}'..='\u{fdef}'));
    assert!(tokenizer.encode(sample).unwrap().into_iter().all(|it| tokens[it as usize].0 != CONTROL || is_exempt(it)));
});
