//! Reads a model's headers and settings from the hub, without its weights.

use std::{
    io::{self, Read, Seek, SeekFrom},
    path::PathBuf,
    sync::Arc,
};

use super::{
    Revision,
    cache::{Repository, looks_whole},
    client::{Client, Failure, RemoteFile},
};
use crate::{
    Result,
    source::{Folder, Opened, Origin, Part, Source, folder::Files},
    units::MIB,
};

/// Each request takes twice as much as the last, since a header may have a few KiB or tens of MiB.
const FIRST_REQUEST: usize = 256 << 10;
const LARGEST_REQUEST: usize = 8 * MIB;

pub(super) fn source(client: &Arc<Client>, repository: &Repository, revision: &Revision) -> Result<Source> {
    let snapshot = repository.snapshot(&revision.commit);
    let preview = Preview { client: client.clone(), snapshot, files: revision.files.clone() };
    let opened = match revision.entry.is_empty() {
        true => Opened::Safetensors(Folder::new(preview)),
        false => Opened::Gguf(revision.files.iter().map(|file| preview.part(file)).collect::<Result<_>>()?),
    };
    Ok(Source(Origin::Opened(opened)))
}

struct Preview {
    client: Arc<Client>,
    snapshot: PathBuf,
    files: Vec<RemoteFile>,
}

impl Preview {
    fn part(&self, file: &RemoteFile) -> Result<Part> {
        let cached = self.snapshot.join(&file.name);
        if looks_whole(&cached, file) {
            return Part::open(&cached);
        }
        let reader =
            Reader { client: self.client.clone(), file: file.clone(), position: 0, start: 0, held: Vec::new() };
        let part = Part::seekable(self.name_of(&file.name), Box::new(reader))?;
        Ok(Part { is_preview: true, ..part })
    }
}

impl Files for Preview {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.files.iter().map(|file| file.name.clone()).collect())
    }

    fn name_of(&self, file: &str) -> String {
        format!("{}/{file}", self.client.repository)
    }

    fn open(&self, name: &str) -> Result<Option<Part>> {
        self.files.iter().find(|file| file.name == name).map(|file| self.part(file)).transpose()
    }
}

struct Reader {
    client: Arc<Client>,
    file: RemoteFile,
    position: usize,
    /// Where `held` lies in the file.
    start: usize,
    held: Vec<u8>,
}

impl Reader {
    fn fetch(&self) -> Result<Vec<u8>, Failure> {
        let len = (2 * self.held.len()).clamp(FIRST_REQUEST, LARGEST_REQUEST);
        let wanted = self.position..self.file.len.min(self.position + len);
        let (coming, mut body) = self.client.get(&self.file, wanted.clone())?;
        let skipped = (wanted.start - coming.start) as u64;
        io::copy(&mut body.by_ref().take(skipped), &mut io::sink()).map_err(Failure::passing)?;
        let mut bytes = vec![0; wanted.end.min(coming.end) - wanted.start];
        body.read_exact(&mut bytes).map_err(Failure::passing)?;
        Ok(bytes)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.file.len {
            return Ok(0);
        }
        if !(self.start..self.start + self.held.len()).contains(&self.position) {
            self.held = self.client.retry(|| self.fetch()).map_err(io::Error::other)?;
            self.start = self.position;
        }
        let count = (&self.held[self.position - self.start..]).read(buffer)?;
        self.position += count;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset as usize,
            SeekFrom::End(offset) => self.file.len.saturating_add_signed(offset as isize),
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset as isize),
        };
        Ok(self.position as u64)
    }
}
