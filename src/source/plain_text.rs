//! Text files, as editors and PowerShell save them.

/// Why bytes are not text. Each message follows the name of what held them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NotText {
    /// They are in some other encoding.
    #[error("is not UTF-8 text, nor UTF-16 with a byte-order mark; save it as UTF-8")]
    Malformed,
    /// They are binary, or UTF-16 without its mark.
    #[error("has NUL bytes, so it is not text; save it as UTF-8")]
    Nul,
}

/// UTF-8, or the UTF-16 that a byte-order mark announces. The mark is left out.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, ..) if text.contains('\0') => Err(NotText::Nul),
        (_, _, true) => Err(NotText::Malformed),
        (text, ..) => Ok(text.into_owned()),
    }
}
