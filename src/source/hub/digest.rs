//! The hashes by which the hub names a file's contents.

use sha1::Sha1;
use sha2::{Digest as _, Sha256};

use super::client::RemoteFile;

#[derive(Clone)]
pub(super) enum Digest {
    /// For files in large-file storage.
    Sha256(Sha256),
    /// For files in git, which hashes a header first.
    GitSha1(Sha1),
    /// A mirror may give a tag that is no hash.
    Unknown,
}

impl Digest {
    pub fn new(file: &RemoteFile) -> Self {
        match hex::decode(&file.etag).map(|bytes| bytes.len()) {
            Ok(32) => Self::Sha256(Sha256::new()),
            Ok(20) => Self::GitSha1(Sha1::new_with_prefix(format!("blob {}\0", file.len))),
            _ => Self::Unknown,
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::GitSha1(hasher) => hasher.update(bytes),
            Self::Unknown => {}
        }
    }

    pub fn contradicts(&self, file: &RemoteFile) -> bool {
        let found = match self.clone() {
            Self::Sha256(hasher) => hex::encode(hasher.finalize()),
            Self::GitSha1(hasher) => hex::encode(hasher.finalize()),
            Self::Unknown => return false,
        };
        !found.eq_ignore_ascii_case(&file.etag)
    }
}
