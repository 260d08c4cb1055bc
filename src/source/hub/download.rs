//! Fetches files into the cache. A blob gets its name only when its length and its hash are right.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use super::{
    HubModel, Revision,
    cache::{looks_whole, with_folder},
    client::{Client, Failure, RemoteFile},
    digest::Digest,
};
use crate::{Error, Result, units::MIB};

/// The hub sends over 50 GB only in ranges.
const LARGEST_REQUEST: usize = 16 * 1024 * MIB;
/// How often a file may arrive with a wrong hash. Each costs a whole download.
const WRONG_ARRIVALS: usize = 3;
const PIECE: usize = 256 << 10;

/// Hears how many bytes of a file there are, and may cancel.
type Report<'a> = &'a dyn Fn(usize) -> Result<()>;

pub(super) fn revision(model: &HubModel, revision: &Revision) -> Result<()> {
    let snapshot = model.repository.snapshot(&revision.commit);
    let is_there = |file: &RemoteFile| looks_whole(&snapshot.join(&file.name), file);
    let missing = Vec::from_iter(revision.files.iter().filter(|file| !is_there(file)));
    let total = missing.iter().map(|file| file.len).fold(0, usize::saturating_add);
    let mut done = 0;
    for file in missing {
        let report = |bytes| model.progress.as_ref().map_or(Ok(()), |progress| progress.report(done + bytes, total));
        let _lock = lock(&model.repository.lock(file), &report)?;
        // The lock's last holder may have fetched it.
        if !is_there(file) {
            let blob = model.repository.blob(file);
            // Most commits change no weights, and those that are in use need not be hashed again.
            if !(looks_whole(&blob, file) && (model.is_cached() || has_right_hash(&blob, file, &report)?)) {
                fetch(&model.client, file, &blob, &report)?;
            }
            model.repository.link(&revision.commit, file)?;
        }
        report(file.len)?;
        done += file.len;
    }
    // A cache that is complete may be read-only.
    if let Err(error) = model.repository.set_main(&revision.commit) {
        tracing::info!("the cache keeps its earlier reference; {error}");
    }
    Ok(())
}

/// Another client may hold it for a whole download, so the caller gets to cancel.
fn lock(path: &Path, report: Report<'_>) -> Result<File> {
    let file = with_folder(path, |path| File::create(path))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(Error::io(path.display(), error)),
            Err(TryLockError::WouldBlock) => report(0)?,
        }
        thread::sleep(Duration::from_millis(100));
    }
}

fn has_right_hash(path: &Path, file: &RemoteFile, report: Report<'_>) -> Result<bool> {
    Ok(!hash(path, file, report)?.digest.contradicts(file))
}

/// The first bytes of a file.
#[derive(Clone)]
struct Prefix {
    len: usize,
    digest: Digest,
}

impl Prefix {
    fn empty(file: &RemoteFile) -> Self {
        Self { len: 0, digest: Digest::new(file) }
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.len += bytes.len();
        self.digest.update(bytes);
    }
}

fn hash(path: &Path, file: &RemoteFile, report: Report<'_>) -> Result<Prefix> {
    let unreadable = |error| Error::io(path.display(), error);
    let mut stored = File::open(path).map_err(unreadable)?.take(file.len as u64);
    let mut prefix = Prefix::empty(file);
    let mut buffer = vec![0; PIECE];
    loop {
        match stored.read(&mut buffer).map_err(unreadable)? {
            0 => return Ok(prefix),
            count => prefix.extend(&buffer[..count]),
        }
        // The last byte is reported once the file has proved right.
        report(prefix.len - 1)?;
    }
}

fn fetch(client: &Client, file: &RemoteFile, blob: &Path, report: Report<'_>) -> Result<()> {
    let mut draft = Draft::open(blob.with_file_name(format!("{}.incomplete", file.etag)), file, report)?;
    for _ in 0..WRONG_ARRIVALS {
        draft.complete(client, file, report)?;
        if !draft.prefix.digest.contradicts(file) {
            return draft.persist(blob);
        }
        tracing::warn!("{} arrived with a wrong hash, and is discarded", file.name);
        draft.cut_to(Prefix::empty(file))?;
    }
    let Draft { path, .. } = draft;
    let _ = fs::remove_file(path);
    Err(client.failed(format!("{} keeps arriving with a wrong hash; check HF_ENDPOINT and any proxy", file.name)))
}

/// A blob in the making, which any client may have begun.
struct Draft {
    path: PathBuf,
    stored: File,
    prefix: Prefix,
}

impl Draft {
    fn open(path: PathBuf, file: &RemoteFile, report: Report<'_>) -> Result<Self> {
        // Not to append: Windows would then deny `set_len`.
        let stored = with_folder(&path, |path| File::options().create(true).write(true).truncate(false).open(path))?;
        let mut draft = Self { path, stored, prefix: Prefix::empty(file) };
        let kept = match draft.prefix.digest {
            // Nothing would show a fault in what is there.
            Digest::Unknown => {
                tracing::warn!("the hub gave no hash for {}, so only its length is checked", file.name);
                Prefix::empty(file)
            }
            _ => hash(&draft.path, file, report)?,
        };
        draft.cut_to(kept)?;
        Ok(draft)
    }

    fn complete(&mut self, client: &Client, file: &RemoteFile, report: Report<'_>) -> Result<()> {
        let mut failures = 0;
        let mut furthest = self.prefix.len;
        while self.prefix.len < file.len {
            let outcome = self.receive(client, file, report);
            // A long download may break any number of times, as long as it gets further.
            if self.prefix.len > furthest {
                furthest = self.prefix.len;
                failures = 0;
            }
            if let Err(failure) = outcome {
                client.back_off(failure, &mut failures, || report(self.prefix.len))?;
            }
        }
        Ok(())
    }

    /// Takes the answer to one request.
    fn receive(&mut self, client: &Client, file: &RemoteFile, report: Report<'_>) -> Result<(), Failure> {
        let wanted = self.prefix.len..file.len.min(self.prefix.len + LARGEST_REQUEST);
        let (coming, mut body) = client.get(file, wanted)?;
        if coming.start == 0 {
            self.cut_to(Prefix::empty(file))?;
        }
        let before = self.prefix.clone();
        let mut buffer = vec![0; PIECE];
        while self.prefix.len < coming.end {
            report(self.prefix.len)?;
            let broken =
                |error| Failure::passing(format!("{} broke off at byte {}: {error}", file.name, self.prefix.len));
            let count = body.read(&mut buffer).map_err(broken)?;
            // An answer that is complete at another length is something else, such as a proxy's page.
            if count == 0 || self.prefix.len + count > coming.end {
                self.cut_to(before)?;
                return Err(Failure::passing(format!("the answer does not have the length of {}", file.name)));
            }
            self.stored.write_all(&buffer[..count]).map_err(|error| self.unwritable(error))?;
            self.prefix.extend(&buffer[..count]);
        }
        Ok(())
    }

    fn cut_to(&mut self, prefix: Prefix) -> Result<()> {
        let len = prefix.len as u64;
        self.prefix = prefix;
        let cut = self.stored.set_len(len).and_then(|()| self.stored.seek(SeekFrom::Start(len)));
        cut.map(drop).map_err(|error| self.unwritable(error))
    }

    fn persist(self, blob: &Path) -> Result<()> {
        // Otherwise a power cut could leave a blob with its name and without its bytes.
        self.stored.sync_all().map_err(|error| self.unwritable(error))?;
        drop(self.stored);
        fs::rename(&self.path, blob).map_err(|error| Error::io(blob.display(), error))
    }

    fn unwritable(&self, error: io::Error) -> Error {
        Error::io(self.path.display(), error)
    }
}
