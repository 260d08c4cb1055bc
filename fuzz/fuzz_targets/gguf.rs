//! Any bytes, as a GGUF in memory and as a stream.

#![no_main]

use std::io::Cursor;

use vkinfer::{ModelFile, Source, internal::Inspection};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let runs = Inspection::read(Source::memory(bytes.to_vec()), None).is_ok_and(|it| it.problem.is_none());
    // A stream's length is unknown, so more gets past its header.
    let streamed = ModelFile::open(Source::stream(Cursor::new(bytes.to_vec()))).map(|file| file.info());
    assert!(streamed.is_ok() || !runs);
});
