//! Things that go wrong in the middle of a load.

use std::{
    io::{self, Cursor, Read},
    sync::atomic::Ordering::Relaxed,
};

use vkinfer::{Error, LoadMode, Model, ModelFile, Source};

use crate::support::{assert_close, assert_mentions, devices::Gpus, options, tiny::Tiny, tokens, try_logits};

#[test]
fn a_failure_at_any_call_gives_the_right_logits_or_names_the_device() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(1));
    let (bytes, expected) = (tiny.gguf().bytes(), tiny.logits(&tokens));
    for device in 0..2 {
        for failing_call in 1.. {
            let devices = gpus.altered(|index, it| it.failing_call = if index == device { failing_call } else { 0 });
            let mut options = options(&devices);
            (options.gpu_layers, options.warm_up, options.pin) = (Some(2), Some(1), vkinfer::PinMode::Auto);
            match Model::load(Source::memory(bytes.clone()), &options).and_then(|model| try_logits(&model, &tokens)) {
                Ok(found) => assert_close(&found, &expected),
                Err(error) => assert_mentions(error, &[&format!("GPU {device}"), "on purpose"]),
            }
            if devices[device].calls.load(Relaxed) < failing_call {
                break;
            }
        }
    }
}

#[test]
fn a_read_error_names_the_source() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the cable fell out"))
        }
    }
    let gpus = Gpus::open(2);
    let stream = Cursor::new(Tiny::usual().gguf().bytes()).take(1_500_000).chain(Broken);
    let error = Model::load(Source::stream(stream), &options(&gpus)).unwrap_err();
    assert!(matches!(error, Error::Io { .. }));
    assert_mentions(error, &["the model from a stream", "the cable fell out"]);
}

#[test]
fn a_file_that_shrinks_after_it_is_opened_is_cut_short() {
    let (gpus, file) = (Gpus::open(2), tempfile::NamedTempFile::new().unwrap());
    for mode in [LoadMode::Auto, LoadMode::Mmap, LoadMode::Stream, LoadMode::Direct] {
        std::fs::write(&file, Tiny::usual().gguf().bytes()).unwrap();
        let opened = ModelFile::open(file.path()).unwrap();
        file.as_file().set_len(1_500_000).unwrap();
        let mut options = options(&gpus);
        options.mode = mode;
        assert_mentions(opened.load(&options).unwrap_err(), &["cut short", "found 1500000"]);
    }
}
