//! The alphabet in which byte-level vocabularies spell bytes as printable characters.

use std::{collections::HashMap, sync::LazyLock};

/// A printable Latin-1 byte stands for itself. The others take the characters from U+0100 on, in order.
static BYTES: LazyLock<HashMap<char, u8>> = LazyLock::new(|| {
    let (plain, moved): (Vec<u8>, Vec<u8>) = (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    plain.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(moved)).collect()
});

/// The bytes that a token spells. One that is not in the alphabet is plain text.
pub(super) fn decode(token: &str) -> Vec<u8> {
    token.chars().map(|letter| BYTES.get(&letter).copied()).collect::<Option<_>>().unwrap_or_else(|| token.into())
}
