//! A GGUF file that exists only as a header and a few tiles of weights, which its tensors repeat.

use std::{
    collections::BTreeMap,
    io::{self, Read, Seek, SeekFrom},
    sync::Arc,
};

use fastrand::Rng;

use crate::DType;

/// GGUF's default. Every generated tensor is a multiple of it, so only the header needs padding.
const ALIGNMENT: usize = 32;
/// Runs of 256 weights in a tile. It is prime, so that rows do not repeat in step with it.
const TILE_RUNS: usize = 2039;

pub(super) enum Setting {
    Count(usize),
    Real(f32),
    Text(&'static str),
}

pub(super) struct Tensor {
    pub name: String,
    pub dtype: DType,
    /// From the innermost axis.
    pub shape: Vec<usize>,
    /// About the largest weight.
    pub size: f32,
}

impl Tensor {
    /// Its products keep the size of their inputs, as in a trained model.
    pub fn matrix(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { name: format!("{name}.weight"), dtype, shape: shape.to_vec(), size: 3.0 / (shape[0] as f32).sqrt() }
    }

    pub fn norm(name: &str, width: usize) -> Self {
        Self { size: 1.5, ..Self::matrix(name, DType::F32, &[width]) }
    }

    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.shape.iter().product())
    }
}

/// A range of the file that repeats a tile.
struct Extent {
    start: usize,
    end: usize,
    tile: Arc<[u8]>,
    /// Where in the tile it begins.
    phase: usize,
}

pub(super) struct File {
    extents: Vec<Extent>,
    position: usize,
}

impl File {
    pub fn new(settings: &[(String, Setting)], tensors: &[Tensor]) -> Self {
        let header = header(settings, tensors);
        let mut end = header.len();
        let mut extents = vec![Extent { start: 0, end, tile: header.into(), phase: 0 }];
        let mut random = Rng::with_seed(1);
        let mut tiles = BTreeMap::<(DType, u32), Arc<[u8]>>::new();
        for tensor in tensors {
            let Tensor { dtype, size, .. } = *tensor;
            let tile = tiles
                .entry((dtype, size.to_bits()))
                .or_insert_with(|| dtype.random_weights(256 * TILE_RUNS, size, &mut random).into());
            let start = end;
            end += tensor.bytes();
            extents.push(Extent {
                start,
                end,
                tile: tile.clone(),
                phase: dtype.bytes(256 * random.usize(..TILE_RUNS)),
            });
        }
        Self { extents, position: 0 }
    }
}

fn header(settings: &[(String, Setting)], tensors: &[Tensor]) -> Vec<u8> {
    let word = |value: usize| (value as u32).to_le_bytes().to_vec();
    let long = |value: usize| (value as u64).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut fields = vec![b"GGUF".to_vec(), word(3), long(tensors.len()), long(settings.len())];
    for (key, setting) in settings {
        fields.push(text(key));
        // Each value follows the number of its type.
        fields.extend(match *setting {
            Setting::Count(count) => [word(4), word(count)],
            Setting::Real(real) => [word(6), real.to_le_bytes().to_vec()],
            Setting::Text(value) => [word(8), text(value)],
        });
    }
    let mut offset = 0;
    for tensor in tensors {
        fields.extend([text(&tensor.name), word(tensor.shape.len())]);
        fields.extend(tensor.shape.iter().copied().map(long));
        fields.extend([word(tensor.dtype.ggml_id() as usize), long(offset)]);
        offset += tensor.bytes();
    }
    let mut header = fields.concat();
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    header
}

impl Read for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let index = self.extents.partition_point(|extent| extent.end <= self.position);
        let Some(extent) = self.extents.get(index) else { return Ok(0) };
        let rest = &extent.tile[(extent.phase + self.position - extent.start) % extent.tile.len()..];
        let count = buffer.len().min(rest.len()).min(extent.end - self.position);
        buffer[..count].copy_from_slice(&rest[..count]);
        self.position += count;
        Ok(count)
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let len = self.extents.last().map_or(0, |extent| extent.end);
        let position = match to {
            SeekFrom::Start(offset) => Some(offset as usize),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset as isize),
            SeekFrom::End(offset) => len.checked_add_signed(offset as isize),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}
