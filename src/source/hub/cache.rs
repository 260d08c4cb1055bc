//! One repository's folder in the Hugging Face cache: `blobs/` by hash, and `snapshots/` of links by commit.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::{choice, client::RemoteFile, digest::Digest};
use crate::{Error, Result, host::os, source::disk::part_names, source::impostor, units::MIB};

/// A cached file up to this size is hashed at every use. Weights would take minutes.
const ALWAYS_HASHED: usize = 4 * MIB;

pub(super) struct Repository {
    name: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        let folder = format!("models--{}", name.replace('/', "--"));
        Self { name: name.to_owned(), folder: cache.join(&folder), locks: cache.join(".locks").join(&folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.folder.join("blobs").join(&file.etag)
    }

    pub fn lock(&self, file: &RemoteFile) -> PathBuf {
        self.locks.join(format!("{}.lock", file.etag))
    }

    /// The path to load in the last snapshot that has all of the model's weights. Another type may have
    /// been fetched from a later one.
    pub fn find(&self, tag: Option<&str>) -> Option<PathBuf> {
        let main = fs::read_to_string(self.folder.join("refs/main")).map(|commit| self.snapshot(commit.trim())).ok();
        let mut all = Vec::from_iter(fs::read_dir(self.folder.join("snapshots")).ok()?.flatten().map(|it| it.path()));
        all.sort_by_cached_key(|path| path.metadata().and_then(|it| it.modified()).ok());
        main.into_iter().chain(all.into_iter().rev()).find_map(|snapshot| {
            let choice = choice::choose(&self.name, &files_under(&snapshot, ""), tag).ok()?;
            let mut parts = choice.files.iter().flat_map(|name| part_names(name));
            parts.all(|name| snapshot.join(name).exists()).then(|| snapshot.join(choice.entry))
        })
    }

    /// Gives the file's blob its name in a snapshot, in place of whatever had it.
    pub fn link(&self, commit: &str, file: &RemoteFile) -> Result<()> {
        let depth = 2 + file.name.matches('/').count();
        let relative = Path::new(&"../".repeat(depth)).join("blobs").join(&file.etag);
        with_folder(&self.snapshot(commit).join(&file.name), |link| {
            if fs::read_link(link).is_ok_and(|target| target == relative) {
                return Ok(());
            }
            if link.symlink_metadata().is_ok() {
                fs::remove_file(link)?;
            }
            os::link(&relative, &self.blob(file), link)
        })
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        let reference = self.folder.join("refs/main");
        if fs::read_to_string(&reference).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        // Another client may read it at any moment, so it changes in one step.
        let draft = self.folder.join(format!("main.{:x}.incomplete", fastrand::u64(..)));
        with_folder(&reference, |path| fs::write(&draft, commit).and_then(|()| fs::rename(&draft, path)))
    }
}

/// A quick check of a cached file: its length, and its hash or else its first bytes.
pub(super) fn looks_whole(path: &Path, file: &RemoteFile) -> bool {
    let is_small = file.len <= ALWAYS_HASHED;
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|opened| {
        let len = opened.metadata()?.len();
        opened.take(if is_small { len.min(file.len as u64) } else { 64 }).read_to_end(&mut bytes)?;
        Ok(len as usize)
    });
    if read.ok() != Some(file.len) {
        return false;
    }
    if !is_small {
        return impostor::identify(&bytes).is_none() && (!file.name.ends_with(".gguf") || bytes.starts_with(b"GGUF"));
    }
    let mut digest = Digest::new(file);
    digest.update(&bytes);
    !digest.contradicts(file)
}

/// Runs `action` on a path once its folder exists.
pub(super) fn with_folder<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| action(path))
        .map_err(|error| Error::io(path.display(), error))
}

/// The files below a folder, as the hub names them.
fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().flat_map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files_under(&entry.path(), &format!("{name}/"))
        } else {
            vec![name]
        }
    });
    entries.collect()
}
