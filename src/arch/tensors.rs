//! Finds the tensors that an architecture names, checks their shapes, and makes weights of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    Error, Result,
    format::{Index, Tensor},
    graph::Weight,
    network::{Origin, Run},
};

/// What the names of a GGUF's image and sound encoders start with, where they share its file, as ollama's do. Text
/// passes neither through them nor through a prediction block.
const NOT_FOR_TEXT: [&str; 4] = ["v.", "a.", "mm.", "mtp."];

pub(super) struct Tensors<'a> {
    pub index: &'a Index,
    used: BTreeSet<String>,
    /// Tensors that are used whole, so that one that is used twice is loaded once.
    whole: BTreeMap<String, Weight>,
    pub origins: BTreeMap<usize, Origin>,
}

impl<'a> Tensors<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self { index, used: BTreeSet::new(), whole: BTreeMap::new(), origins: BTreeMap::new() }
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        let other = || self.index.others.get(name).map(|tensor| &tensor.shape[..]);
        self.index.tensors.get(name).map(|tensor| &tensor.shape[..]).or_else(other)
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        let tensor = self.find(name, &[columns, rows])?;
        if !self.whole.contains_key(name) {
            let weight = self.declare(&[(tensor, 0..rows)], columns)?;
            self.whole.insert(name.to_owned(), weight);
        }
        Ok(self.whole[name])
    }

    /// These `runs` of the rows of a tensor, whose `shape` starts with the length of a row.
    pub fn rows(&mut self, name: &str, shape: &[usize], runs: &[Range<usize>]) -> Result<Weight> {
        let tensor = self.find(name, shape)?;
        self.declare(&Vec::from_iter(runs.iter().map(|run| (tensor, run.clone()))), shape[0])
    }

    /// Some `columns` of a matrix.
    pub fn columns(&mut self, name: &str, [width, rows]: [usize; 2], columns: Range<usize>) -> Result<Weight> {
        let whole = self.rows(name, &[width, rows], std::slice::from_ref(&(0..rows)))?;
        if !columns.len().is_multiple_of(whole.dtype.block_weights()) {
            let problem = format!("cannot be cut into {} columns as {}; use another type", columns.len(), whole.dtype);
            return Err(self.unsupported(name, &problem));
        }
        self.origins.entry(whole.id).and_modify(|it| *it = it.slice(0..rows, whole.dtype.bytes(columns.start)));
        Ok(Weight { columns: columns.len(), ..whole })
    }

    /// The taps of a convolution, `length` for each of `width` channels, as one vector.
    pub fn taps(&mut self, name: &str, length: usize, width: usize) -> Result<Weight> {
        let tensor = self.find(name, &[length, width])?;
        self.declare(&[(tensor, 0..1)], length * width)
    }

    /// All rows of these tensors, one after another.
    pub fn concatenated(&mut self, names: &[String], columns: usize) -> Result<Weight> {
        let whole = |name: &String| {
            let rows = self.shape(name).and_then(|shape| shape.get(1)).copied().unwrap_or(1);
            Ok((self.find(name, &[columns, rows])?, 0..rows))
        };
        let pieces = names.iter().map(whole).collect::<Result<Vec<_>>>()?;
        self.declare(&pieces, columns)
    }

    /// The `part` (`gate`, `up` or `down`) of all of a layer's experts, however the file stores them.
    pub fn stack(&mut self, layer: &str, part: &str, shape @ [columns, rows, count]: [usize; 3]) -> Result<Weight> {
        let fused = format!("{layer}ffn_gate_up_exps.weight");
        let apart = |it| format!("{layer}ffn_{part}.{it}.weight");
        let runs = if part != "down" && self.has(&fused) {
            let tensor = self.find(&fused, &[columns, 2 * rows, count])?;
            let first = usize::from(part == "up");
            (first..2 * count).step_by(2).map(|half| (tensor, half * rows..(half + 1) * rows)).collect()
        } else if self.has(&apart(0)) {
            let each = (0..count).map(|expert| Ok((self.find(&apart(expert), &[columns, rows])?, 0..rows)));
            each.collect::<Result<_>>()?
        } else {
            vec![(self.find(&format!("{layer}ffn_{part}_exps.weight"), &shape)?, 0..count * rows)]
        };
        self.declare(&runs, columns)
    }

    /// Accepts a tensor that this use of the model does not need.
    pub fn pass_over(&mut self, name: &str) {
        self.used.insert(name.to_owned());
    }

    /// Accepts all tensors of these layers.
    pub fn pass_over_layers(&mut self, layers: Range<usize>) {
        let layer_of = |name: &str| -> Option<usize> { name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok() };
        let names = self.index.tensors.keys().filter(|name| layer_of(name).is_some_and(|it| layers.contains(&it)));
        self.used.extend(names.cloned());
    }

    /// As llama.cpp refuses a tensor that it has no use for, and `transformers` warns of one.
    pub fn report_unused(&self, architecture: &str) -> Result<()> {
        let is_needed = |name: &str| !self.used.contains(name) && !NOT_FOR_TEXT.iter().any(|it| name.starts_with(it));
        let Some((_, tensor)) = self.index.tensors.iter().find(|(name, _)| is_needed(name)) else { return Ok(()) };
        let problem = format!("tensor {:?} has no place in the {architecture} architecture", tensor.name);
        if self.index.folder.is_some() {
            tracing::warn!("{}: {problem}, and is left out", self.index.parts[tensor.part].name);
            return Ok(());
        }
        let problem = format!("{problem}, and ignoring it would change the results; use another model");
        Err(Error::unsupported(&self.index.metadata.file, problem))
    }

    /// Lengths of one do not count.
    pub fn find(&mut self, name: &str, expected: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.index.tensor(name)?;
        self.check_shape(&tensor.name, &tensor.shape, expected)?;
        self.used.insert(name.to_owned());
        Ok(tensor)
    }

    pub fn check_shape(&self, name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
        let [found, expected] = [found, expected].map(|shape| {
            let mut lengths = Vec::from_iter(shape.iter().copied().filter(|&length| length != 1));
            // Safetensors give the length of a row last.
            if self.index.folder.is_some() {
                lengths.reverse();
            }
            lengths
        });
        if found == expected {
            return Ok(());
        }
        let problem = format!("tensor {name:?} has the shape {found:?}, but the settings call for {expected:?}");
        Err(self.index.metadata.invalid(problem))
    }

    fn unsupported(&self, name: &str, problem: &str) -> Error {
        Error::unsupported(&self.index.metadata.file, format!("tensor {name:?} {problem}"))
    }

    /// A weight made of these rows of these tensors.
    fn declare(&mut self, pieces: &[(&Tensor, Range<usize>)], columns: usize) -> Result<Weight> {
        let first = pieces[0].0;
        if let Some((odd, _)) = pieces.iter().find(|(tensor, _)| tensor.dtype != first.dtype) {
            return Err(
                self.unsupported(&odd.name, &format!("has another type than {:?}; convert it again", first.name))
            );
        }
        let id = self.origins.len();
        let stride = first.dtype.bytes(columns);
        let mut rows = 0;
        let runs = pieces.iter().map(|(tensor, taken)| {
            rows += taken.len();
            Run { rows: rows - taken.len()..rows, part: tensor.part, offset: tensor.offset + taken.start * stride }
        });
        self.origins.insert(id, Origin { name: first.name.clone(), recipe: None, runs: runs.collect(), stride });
        Ok(Weight { id, dtype: first.dtype, rows, columns })
    }
}
