//! Finds the tensors that an architecture names, checks their shapes, and makes weights of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    DType, Error, Result,
    format::{Index, Tensor},
    graph::Weight,
    network::{Origin, Run},
};

pub(super) struct Tensors<'a> {
    index: &'a Index,
    used: BTreeSet<String>,
    /// Tensors that are used whole, so that one that is used twice is loaded once.
    whole: BTreeMap<String, Weight>,
    pub origins: BTreeMap<usize, Origin>,
}

impl<'a> Tensors<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self { index, used: BTreeSet::new(), whole: BTreeMap::new(), origins: BTreeMap::new() }
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.index.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        let tensor = self.find(name, [columns, rows, 1])?;
        if !self.whole.contains_key(name) {
            let weight = self.declare(&[(tensor, 0..rows)], columns);
            self.whole.insert(name.to_owned(), weight);
        }
        Ok(self.whole[name])
    }

    /// The matrices that one tensor holds one after another.
    pub fn fused<const N: usize>(&mut self, name: &str, rows: [usize; N], columns: usize) -> Result<[Weight; N]> {
        let tensor = self.find(name, [columns, rows.iter().sum(), 1])?;
        let mut end = 0;
        Ok(rows.map(|rows| {
            end += rows;
            self.declare(&[(tensor, end - rows..end)], columns)
        }))
    }

    /// The vectors that one tensor holds one after another.
    pub fn fused_vectors<const N: usize>(&mut self, name: &str, lengths: [usize; N]) -> Result<[Weight; N]> {
        let tensor = self.find(name, [lengths.iter().sum(), 1, 1])?;
        let mut end = 0;
        Ok(lengths.map(|length| {
            let rest = Tensor { offset: tensor.offset + tensor.dtype.bytes(end), ..tensor.clone() };
            end += length;
            self.declare(&[(&rest, 0..1)], length)
        }))
    }

    /// The taps of a convolution, `length` for each of `width` channels, as one vector.
    pub fn taps(&mut self, name: &str, length: usize, width: usize) -> Result<Weight> {
        let shape = if self.index.folder.is_some() { [length, 1, width] } else { [length, width, 1] };
        let tensor = self.find(name, shape)?;
        Ok(self.declare(&[(tensor, 0..1)], length * width))
    }

    /// The `part` (`gate`, `up` or `down`) of all of a layer's experts, however the file stores them.
    pub fn stack(&mut self, layer: &str, part: &str, shape @ [columns, rows, count]: [usize; 3]) -> Result<Weight> {
        let fused = format!("{layer}ffn_gate_up_exps.weight");
        let apart = |it| format!("{layer}ffn_{part}.{it}.weight");
        let runs = if part != "down" && self.has(&fused) {
            let tensor = self.find(&fused, [columns, 2 * rows, count])?;
            let first = usize::from(part == "up");
            (first..2 * count).step_by(2).map(|half| (tensor, half * rows..(half + 1) * rows)).collect()
        } else if self.has(&apart(0)) {
            let each = (0..count).map(|expert| Ok((self.find(&apart(expert), [columns, rows, 1])?, 0..rows)));
            each.collect::<Result<_>>()?
        } else {
            vec![(self.find(&format!("{layer}ffn_{part}_exps.weight"), shape)?, 0..count * rows)]
        };
        if let Some((odd, _)) = runs.iter().find(|(tensor, _)| tensor.dtype != runs[0].0.dtype) {
            let problem = format!("tensor {:?} has another type than its fellow experts; convert it again", odd.name);
            return Err(Error::unsupported(&self.index.metadata.file, problem));
        }
        Ok(self.declare(&runs, columns))
    }

    /// Accepts a tensor that this use of the model does not need.
    pub fn pass_over(&mut self, name: &str) {
        self.used.insert(name.to_owned());
    }

    /// Accepts all tensors of these layers. Those without a GGUF name keep that of Hugging Face.
    pub fn pass_over_layers(&mut self, layers: Range<usize>) {
        let layer_of = |name: &str| -> Option<usize> {
            name.strip_prefix("blk.").or(name.strip_prefix("model.layers."))?.split_once('.')?.0.parse().ok()
        };
        let names = self.index.tensors.keys().filter(|name| layer_of(name).is_some_and(|it| layers.contains(&it)));
        self.used.extend(names.cloned());
    }

    pub fn refuse_unused(&self, architecture: &str) -> Result<()> {
        // ollama keeps an image encoder and its projector in the same file. Text does not pass through them.
        let is_for_images = |name: &str| name.starts_with("v.") || name.starts_with("mm.");
        let mut tensors = self.index.tensors.iter();
        let Some((_, tensor)) = tensors.find(|(name, _)| !self.used.contains(*name) && !is_for_images(name)) else {
            return Ok(());
        };
        let problem = format!(
            "tensor {:?} has no place in the {architecture} architecture, and ignoring it would change the \
             results; use another model",
            tensor.name
        );
        Err(Error::unsupported(&self.index.metadata.file, problem))
    }

    fn find(&mut self, name: &str, expected: [usize; 3]) -> Result<&'a Tensor> {
        let metadata = &self.index.metadata;
        let tensor = self.index.tensors.get(name);
        let tensor = tensor.ok_or_else(|| metadata.invalid(format!("tensor {name:?} is missing")))?;
        let trimmed = |shape: &[usize]| shape[..shape.iter().rposition(|&it| it != 1).map_or(0, |at| at + 1)].to_vec();
        let found = trimmed(&tensor.shape);
        let expected = trimmed(&expected);
        if found != expected {
            let name = &tensor.name;
            let problem = format!("tensor {name:?} has the shape {found:?}, but the settings call for {expected:?}");
            return Err(metadata.invalid(problem));
        }
        self.used.insert(name.to_owned());
        Ok(tensor)
    }

    /// A weight made of these rows of these tensors, which have one type.
    fn declare(&mut self, pieces: &[(&Tensor, Range<usize>)], columns: usize) -> Weight {
        let (name, dtype): (_, DType) = (pieces[0].0.name.clone(), pieces[0].0.dtype);
        let id = self.origins.len();
        let stride = dtype.bytes(columns);
        let mut rows = 0;
        let runs = pieces.iter().map(|(tensor, taken)| {
            rows += taken.len();
            Run { rows: rows - taken.len()..rows, part: tensor.part, offset: tensor.offset + taken.start * stride }
        });
        self.origins.insert(id, Origin { name, runs: runs.collect(), stride });
        Weight { id, dtype, rows, columns }
    }
}
