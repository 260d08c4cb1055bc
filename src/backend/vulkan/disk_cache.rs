//! Disposable files in the user's cache folder. One that is stale or damaged reads as missing.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::{Path, PathBuf},
};

use super::kernel::SHADER_VERSION;
use crate::{Error, Result};

pub(super) fn default_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("VKINFER_CACHE").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("vkinfer")))
}

/// A file for one card, driver and version of the shaders. Its first line is a checksum.
#[derive(Clone)]
pub(super) struct CacheFile {
    pub path: PathBuf,
    key: u64,
}

impl CacheFile {
    pub fn new(folder: &Path, device_identity: &str, extension: &str) -> Self {
        // The version is in the checksum and not the name, so an upgrade replaces the file.
        let path = folder.join(format!("{:016x}.{extension}", hash(device_identity)));
        Self { path, key: hash((device_identity, SHADER_VERSION)) }
    }

    pub fn load(&self) -> Option<Vec<u8>> {
        let file = fs::read(&self.path).ok()?;
        let (first_line, bytes) = file.split_at_checked(self.first_line(&[]).len())?;
        (first_line == self.first_line(bytes).as_bytes()).then(|| bytes.to_vec())
    }

    /// Replaces the file in one step, since other processes may be reading it.
    pub fn store(&self, bytes: &[u8]) -> Result<()> {
        let folder = self.path.parent().unwrap_or(Path::new("."));
        let stored = fs::create_dir_all(folder).and_then(|()| {
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(self.first_line(bytes).as_bytes())?;
            draft.write_all(bytes)?;
            Ok(draft.persist(&self.path)?)
        });
        stored.map(drop).map_err(|error| Error::io(self.path.display(), error))
    }

    fn first_line(&self, bytes: &[u8]) -> String {
        format!("{:016x}\n", hash((self.key, bytes)))
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intact_file_of_this_version_loads() {
        let folder = tempfile::tempdir().unwrap();
        let file = CacheFile::new(&folder.path().join("new"), "card", "bin");
        assert_eq!(file.load(), None);
        file.store(b"contents").unwrap();
        assert_eq!(file.load().unwrap(), b"contents");
        assert_eq!(CacheFile { key: file.key + 1, ..file.clone() }.load(), None);
        let intact = fs::read(&file.path).unwrap();
        for damaged in [&intact[..3], &intact[..intact.len() - 1], &[&intact[..], b"x"].concat()] {
            fs::write(&file.path, damaged).unwrap();
            assert_eq!(file.load(), None);
        }
    }
}
