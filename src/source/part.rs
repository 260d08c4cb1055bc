//! One file's worth of bytes, read by offset whatever holds them.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use parking_lot::Mutex;

use crate::{
    Error, Result,
    host::{HostRegion, os},
};

pub(crate) trait ReadSeek: Read + Seek + Send {}
impl<T: Read + Seek + Send> ReadSeek for T {}

pub(crate) struct Part {
    /// What errors call it.
    pub name: String,
    /// Unknown for a stream.
    pub len: Option<usize>,
    pub bytes: Bytes,
    /// Whether it stands for a file that has not been downloaded.
    pub is_preview: bool,
}

pub(crate) enum Bytes {
    File { file: File, start: usize },
    Memory(HostRegion),
    Seekable { reader: Mutex<Box<dyn ReadSeek>>, start: usize },
    Stream(Mutex<Stream>),
}

pub(crate) struct Stream {
    reader: BufReader<Box<dyn Read + Send>>,
    position: usize,
}

impl Part {
    fn new(name: String, len: Option<usize>, bytes: Bytes) -> Self {
        Self { name, len, bytes, is_preview: false }
    }

    /// Opens a regular file, or a pipe as a stream.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| Error::io(&name, error))?;
        let metadata = file.metadata().map_err(|error| Error::io(&name, error))?;
        Ok(if metadata.is_file() {
            Self::new(name, Some(metadata.len() as usize), Bytes::File { file, start: 0 })
        } else {
            Self::stream(name, Box::new(file))
        })
    }

    pub fn file_range(file: File, start: usize, len: usize) -> Result<Self> {
        let name = format!("the model at offset {start} of an open file");
        let size = file.metadata().map_err(|error| Error::io(&name, error))?.len() as usize;
        if start > size || len > size - start {
            let problem = format!("its {len} bytes end beyond the file's {size}; check the offset and the length");
            return Err(Error::invalid_model(name, problem));
        }
        Ok(Self::new(name, Some(len), Bytes::File { file, start }))
    }

    pub fn memory(name: String, region: HostRegion) -> Self {
        Self::new(name, Some(region.len()), Bytes::Memory(region))
    }

    /// The model starts where the reader stands.
    pub fn seekable(name: String, mut reader: Box<dyn ReadSeek>) -> Result<Self> {
        let mut seek = |to| reader.seek(to).map(|at| at as usize).map_err(|error| Error::io(&name, error));
        let (start, end) = (seek(SeekFrom::Current(0))?, seek(SeekFrom::End(0))?);
        let bytes = Bytes::Seekable { reader: Mutex::new(reader), start };
        Ok(Self::new(name, Some(end.saturating_sub(start)), bytes))
    }

    pub fn stream(name: String, reader: Box<dyn Read + Send>) -> Self {
        let stream = Stream { reader: BufReader::new(reader), position: 0 };
        Self::new(name, None, Bytes::Stream(Mutex::new(stream)))
    }

    /// Whether reads must come in rising order.
    pub fn is_stream(&self) -> bool {
        matches!(self.bytes, Bytes::Stream(_))
    }

    /// Reads from the first byte on, for a header.
    pub fn reader(&self) -> impl Read + '_ {
        // A stream cannot give back what a buffer here read ahead. It has a buffer of its own.
        let capacity = if self.is_stream() { 0 } else { 1 << 16 };
        BufReader::with_capacity(capacity, Cursor { part: self, offset: 0 })
    }

    /// Fills `buffer`, or says that the bytes are not all there.
    pub fn read_exact_at(&self, mut offset: usize, mut buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len();
        while !buffer.is_empty() {
            match self.read_at(offset, buffer) {
                Ok(0) => return Err(self.cut_short(end, self.present_len())),
                Ok(count) => (offset, buffer) = (offset + count, &mut buffer[count..]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::io(&self.name, error)),
            }
        }
        Ok(())
    }

    pub fn cut_short(&self, expected: usize, found: usize) -> Error {
        let problem = format!("cut short: expected at least {expected} bytes, found {found}; download it again");
        Error::invalid_model(&self.name, problem)
    }

    /// How many bytes there turned out to be, after a read has met the end.
    pub fn present_len(&self) -> usize {
        let now = match &self.bytes {
            Bytes::Stream(stream) => return stream.lock().position,
            Bytes::File { file, start } => file.metadata().ok().map(|now| (now.len() as usize).saturating_sub(*start)),
            Bytes::Memory(_) | Bytes::Seekable { .. } => None,
        };
        now.into_iter().chain(self.len).min().unwrap_or(0)
    }

    fn read_at(&self, offset: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.len.map_or(usize::MAX, |len| len.saturating_sub(offset)).min(buffer.len());
        let buffer = &mut buffer[..count];
        match &self.bytes {
            _ if count == 0 => Ok(0),
            Bytes::File { file, start } => os::read_at(file, buffer, start + offset),
            Bytes::Memory(region) => {
                buffer.copy_from_slice(&region.read().map_err(io::Error::other)?[offset..offset + count]);
                Ok(count)
            }
            Bytes::Seekable { reader, start } => {
                let mut reader = reader.lock();
                reader.seek(SeekFrom::Start((start + offset) as u64))?;
                reader.read(buffer)
            }
            Bytes::Stream(stream) => stream.lock().read_at(offset, buffer),
        }
    }
}

impl Stream {
    fn read_at(&mut self, offset: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let gap = offset.checked_sub(self.position).ok_or_else(|| io::Error::other("a stream cannot be read twice"))?;
        if gap > 0 {
            self.position += io::copy(&mut self.reader.by_ref().take(gap as u64), &mut io::sink())? as usize;
        }
        let count = if self.position == offset { self.reader.read(buffer)? } else { 0 };
        self.position += count;
        Ok(count)
    }
}

struct Cursor<'a> {
    part: &'a Part,
    offset: usize,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.part.read_at(self.offset, buffer)?;
        self.offset += count;
        Ok(count)
    }
}
