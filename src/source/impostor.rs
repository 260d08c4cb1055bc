//! Recognises the files that people mistake for models.

/// What a file that starts with `head` is instead of a model, and what to do about it.
pub(crate) fn identify(head: &[u8]) -> Option<&'static str> {
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    let starts = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| text.starts_with(prefix));
    Some(if head.is_empty() {
        "the file is empty; download it again"
    } else if starts(&[b"version "]) {
        "this is a Git LFS pointer, not the model; run `git lfs pull`"
    } else if starts(&[b"<!do", b"<html", b"<?xml"]) {
        "this is a web page, not the model; use the page's download link"
    } else if starts(&[b"lmgg", b"fmgg", b"tjgg", b"algg"]) {
        "this is a GGML file, the format before GGUF; download a GGUF version of the model"
    } else if starts(&[b"pk\x03\x04"]) {
        "this is a ZIP archive or a PyTorch checkpoint; use a GGUF or safetensors version of the model"
    } else {
        return None;
    })
}
