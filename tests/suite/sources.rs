//! Every source, mode and rung loads the same model.

use std::{
    fs::{self, File},
    io::{self, Cursor, Read, Seek, SeekFrom},
    ops::ControlFlow,
    path::Path,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use vkinfer::{Error, LoadMode, Model, ModelFile, OnProgress, Source, internal};

use crate::support::{
    assert_close, assert_mentions,
    devices::{Gpus, Imports},
    logits, on_cpu, options,
    tiny::Tiny,
    tokens,
};

const MODES: [LoadMode; 4] = [LoadMode::Auto, LoadMode::Mmap, LoadMode::Stream, LoadMode::Direct];

/// Bytes that start at an odd address.
struct Shifted(Vec<u8>);

impl AsRef<[u8]> for Shifted {
    fn as_ref(&self) -> &[u8] {
        &self.0[1..]
    }
}

/// Gives a few bytes at a time, and is often interrupted.
struct Trickle(Cursor<Vec<u8>>, bool);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1 = !self.1;
        let len = buffer.len().min(1001);
        if self.1 { Err(io::ErrorKind::Interrupted.into()) } else { self.0.read(&mut buffer[..len]) }
    }
}

fn write_parts(folder: &Path, parts: &[Vec<u8>]) {
    for (number, part) in (1..).zip(parts) {
        fs::write(folder.join(format!("tiny-{number:05}-of-00003.gguf")), part).unwrap();
    }
}

/// Each way to name the model, and the modes that matter to it.
fn every_source(folder: &Path) -> Vec<(String, Source, LoadMode)> {
    let gguf = Tiny::usual().gguf();
    let (bytes, parts) = (gguf.bytes(), gguf.split(3));
    let (single, bundle, split) = (folder.join("un modèle.gguf"), folder.join("bundle"), folder.join("split"));
    fs::write(&single, &bytes).unwrap();
    fs::write(&bundle, [&[7; 4099], &bytes[..], b"more"].concat()).unwrap();
    fs::create_dir_all(&split).unwrap();
    write_parts(&split, &parts);
    let mut inside = File::open(&bundle).unwrap();
    inside.seek(SeekFrom::Start(4099)).unwrap();
    let [first, second, third] = parts.try_into().unwrap();

    let mut sources = vec![
        ("a vector", Source::memory(bytes.clone())),
        ("shared bytes", Source::memory(Arc::<[u8]>::from(&bytes[..]))),
        ("static bytes", Source::memory(&*bytes.clone().leak())),
        ("an odd address", Source::memory(Shifted([&[0], &bytes[..]].concat()))),
        ("a seekable reader", Source::seekable(inside)),
        ("a stream", Source::stream(Trickle(Cursor::new(bytes.clone()), false))),
        ("a folder", Source::path(&split)),
        ("parts in memory", Source::split([&third, &first, &second].map(|part| Source::memory(part.clone())))),
        (
            "mixed parts",
            Source::split([
                Source::stream(Cursor::new(first)),
                Source::memory(third),
                Source::seekable(Cursor::new(second)),
            ]),
        ),
    ];
    let mut sources = Vec::from_iter(sources.drain(..).map(|(name, source)| (name.to_owned(), source, LoadMode::Auto)));
    for mode in MODES {
        let range = Source::file_range(File::open(&bundle).unwrap(), 4099, bytes.len() as u64);
        let files = [
            ("a path", Source::path(&single)),
            ("a range", range),
            ("a part", split.join("tiny-00002-of-00003.gguf").into()),
        ];
        sources.extend(files.map(|(name, source)| (format!("{name}, {mode}"), source, mode)));
    }
    sources
}

#[test]
fn every_source_mode_and_rung_gives_identical_logits() {
    let (gpus, folder, tokens) = (Gpus::open(2), tempfile::tempdir().unwrap(), tokens(11));
    let mut expected = None;
    let habits = [
        ([Imports::Anything; 2], 4096),
        ([Imports::Writable, Imports::Anything], 65536),
        ([Imports::Nothing, Imports::Writable], 4096),
        ([Imports::UpTo(65536); 2], 65536),
    ];
    for (imports, alignment) in habits {
        let devices = gpus
            .altered(|index, it| (it.imports, it.capabilities.import_alignment) = (imports[index], Some(alignment)));
        for (name, source, mode) in every_source(folder.path()) {
            let mut options = options(&devices);
            (options.mode, options.gpu_layers, options.batch) = (mode, Some(2), Some(10));
            let model = Model::load(source, &options).unwrap_or_else(|error| panic!("{name}, {imports:?}: {error}"));
            if !name.contains("part") && !name.contains("folder") {
                internal::verify(&model, folder.path().join("un modèle.gguf")).unwrap();
            }
            let found = logits(&model, &tokens);
            assert!(found == *expected.get_or_insert_with(|| found.clone()), "{name}, {imports:?}");
        }
    }
    assert_close(&expected.unwrap(), &Tiny::usual().logits(&tokens));
}

#[test]
fn the_callers_memory_is_used_in_place_and_held_only_while_it_is_needed() {
    let (gpus, bytes) = (Gpus::open(1), Arc::<[u8]>::from(Tiny::usual().gguf().bytes()));
    for (gpu_layers, held) in [(3, false), (0, true)] {
        let devices = gpus.altered(|_, _| {});
        let mut options = options(&devices);
        options.gpu_layers = Some(gpu_layers);
        let model = Model::load(Source::memory(bytes.clone()), &options).unwrap();
        let imported = devices[0].imported.lock().unwrap().clone();
        let ours = imported.iter().filter(|it| it.start.wrapping_sub(bytes.as_ptr().addr()) < bytes.len());
        assert!(ours.map(|it| it.len()).sum::<usize>() > bytes.len() * 9 / 10);
        assert!(devices[0].host_allocated.load(Relaxed) < bytes.len() / 10);
        assert_eq!(Arc::strong_count(&bytes) > 1, held);
        drop(model);
        assert_eq!(Arc::strong_count(&bytes), 1);
    }
}

#[test]
fn a_missing_or_repeated_part_is_named() {
    let (folder, parts) = (tempfile::tempdir().unwrap(), Tiny::usual().gguf().split(3));
    write_parts(folder.path(), &parts);
    fs::remove_file(folder.path().join("tiny-00003-of-00003.gguf")).unwrap();
    let refusal = |source: Source| ModelFile::open(source).err().unwrap();
    assert_mentions(
        refusal(folder.path().join("tiny-00001-of-00003.gguf").into()),
        &["tiny-00003-of-00003.gguf", "missing"],
    );
    let in_memory =
        |indices: &[usize]| Source::split(indices.iter().map(|&index| Source::memory(parts[index].clone())));
    assert_mentions(refusal(in_memory(&[0, 2])), &["part 2 of 3", "missing"]);
    assert_mentions(refusal(in_memory(&[1])), &["part 1 of 3", "missing"]);
    assert_mentions(refusal(in_memory(&[0, 1, 1, 2])), &["same part"]);
}

#[test]
fn progress_rises_to_the_total_and_can_cancel() {
    let (gpus, bytes) = (Gpus::open(2), Tiny::usual().gguf().bytes());
    let reports = Arc::new(Mutex::new(Vec::new()));
    let mut options = options(&gpus);
    let log = reports.clone();
    options.progress = Some(OnProgress::new(move |it| {
        log.lock().unwrap().push((it.done, it.total));
        ControlFlow::Continue(())
    }));
    Model::load(Source::memory(bytes.clone()), &options).unwrap();
    let reports = reports.lock().unwrap();
    let (done, total) = *reports.last().unwrap();
    assert!(
        reports.is_sorted() && reports[0].0 == 0 && done == total && total.abs_diff(bytes.len()) < 16384,
        "{reports:?}"
    );

    options.progress =
        Some(OnProgress::new(|it| if it.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }));
    assert!(matches!(Model::load(Source::memory(bytes), &options), Err(Error::Cancelled)));
}

#[test]
fn verifying_finds_a_single_changed_byte() {
    let mut gguf = Tiny::usual().gguf();
    let model = Model::load(Source::memory(gguf.bytes()), &on_cpu()).unwrap();
    gguf.tensor("blk.1.ffn_up.weight").bytes[777] ^= 1;
    assert_mentions(internal::verify(&model, Source::memory(gguf.bytes())).unwrap_err(), &["blk.1.ffn_up.weight"]);
}
