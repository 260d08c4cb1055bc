//! The alphabet in which byte-level vocabularies spell bytes as printable characters.

use std::{array, collections::HashMap, sync::LazyLock};

use super::vocabulary::{Kind, Token};

/// A printable Latin-1 byte stands for itself. The others take the characters from U+0100 on, in order.
static LETTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
    let mut spare = '\u{100}'..;
    array::from_fn(|byte| match byte as u8 {
        byte @ (33..=126 | 161..=172 | 174..) => char::from(byte),
        _ => spare.next().unwrap_or_default(),
    })
});

static BYTES: LazyLock<HashMap<char, u8>> = LazyLock::new(|| LETTERS.into_iter().zip(0..=u8::MAX).collect());

pub(super) fn encode(text: &str) -> String {
    text.bytes().map(|byte| LETTERS[usize::from(byte)]).collect()
}

/// The bytes that a token spells. One that was added, or is not in the alphabet, is plain text.
pub(super) fn spell(Token { spelling, kind }: &Token) -> Vec<u8> {
    let bytes: Option<_> = spelling.chars().map(|letter| BYTES.get(&letter).copied()).collect();
    bytes.filter(|_| *kind != Kind::Added).unwrap_or_else(|| spelling.clone().into_bytes())
}
