//! What an architecture builds with: graph operations whose weights are named by tensor.

use std::collections::BTreeMap;

use super::{
    Network, Origin,
    config::{Config, Settings},
    rope,
};
use crate::{
    Error, Result,
    format::Index,
    graph::{Builder, Pairing, Value, Weight},
};

pub(super) struct Net<'a> {
    pub config: Config,
    pub graph: Builder,
    settings: Settings<'a>,
    index: &'a Index,
    /// What tensor names start with in the current section.
    prefix: String,
    weights: BTreeMap<String, Weight>,
    origins: Vec<Origin>,
    cuts: Vec<usize>,
    angles: Option<Value>,
}

impl<'a> Net<'a> {
    pub fn new(architecture: &'static str, index: &'a Index) -> Result<Self> {
        let settings = Settings { architecture, metadata: &index.metadata };
        Ok(Self {
            config: Config::read(settings)?,
            graph: Builder::new(),
            settings,
            index,
            prefix: String::new(),
            weights: BTreeMap::new(),
            origins: Vec::new(),
            cuts: vec![0],
            angles: None,
        })
    }

    pub fn begin_layer(&mut self, layer: usize) {
        self.cuts.push(self.graph.node_count());
        self.prefix = format!("blk.{layer}.");
    }

    pub fn begin_head(&mut self) {
        self.cuts.push(self.graph.node_count());
        self.prefix.clear();
    }

    pub fn embed(&mut self) -> Result<Value> {
        let table = self.weight("token_embd.weight", self.vocabulary(), self.config.width)?;
        Ok(self.graph.embed(table))
    }

    pub fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let gain = self.weight(&format!("{}{name}.weight", self.prefix), 1, self.config.width)?;
        Ok(self.graph.rms_norm(x, gain, self.config.epsilon))
    }

    pub fn linear(&mut self, x: Value, name: &str, outputs: usize) -> Result<Value> {
        let weight = self.weight(&format!("{}{name}.weight", self.prefix), outputs, self.graph.width(x))?;
        Ok(self.graph.matmul(x, weight))
    }

    /// `pairing` is the one in GGUF files. Hugging Face checkpoints always pair halves.
    pub fn rope(&mut self, x: Value, pairing: Pairing) -> Result<Value> {
        let pairing = if self.index.folder.is_some() { Pairing::Halves } else { pairing };
        let angles = self.angles()?;
        Ok(self.graph.rope(x, angles, self.config.heads.size, pairing))
    }

    /// The output projection, which is the embedding table in a model that has none of its own.
    pub fn logits(&mut self, x: Value) -> Result<Value> {
        let untied = self.has("output.weight") || self.settings.get("tied_output")? == Some(false);
        self.linear(x, if untied { "output" } else { "token_embd" }, self.vocabulary())
    }

    pub fn finish(mut self) -> Result<Network> {
        let Settings { architecture, metadata } = self.settings;
        if let Some((_, tensor)) = self.index.tensors.iter().find(|(name, _)| !self.weights.contains_key(*name)) {
            let problem = format!(
                "tensor {:?} has no place in the {architecture} architecture, and ignoring it would change the \
                 results; use another model",
                tensor.name
            );
            return Err(Error::unsupported(&metadata.file, problem));
        }
        self.cuts.push(self.graph.node_count());
        let graph = self.graph.finish().map_err(|mistake| Error::unsupported(&metadata.file, mistake))?;
        let grains = graph.weights_in_heads().map(|(weight, head_size)| (weight.id, head_size)).collect();
        Ok(Network {
            architecture,
            graph,
            grains,
            cuts: self.cuts,
            origins: self.origins,
            trained_context: self.config.context,
        })
    }

    fn angles(&mut self) -> Result<Value> {
        if let Some(angles) = self.angles {
            return Ok(angles);
        }
        const DIVISORS: &str = "rope_freqs.weight";
        let frequencies = rope::frequencies(self.settings, self.config.heads.size)?;
        let divisors = self.has(DIVISORS).then(|| self.weight(DIVISORS, 1, frequencies.len())).transpose()?;
        Ok(*self.angles.insert(self.graph.angles(&frequencies, divisors)))
    }

    fn has(&self, name: &str) -> bool {
        self.index.tensors.contains_key(name)
    }

    fn vocabulary(&self) -> usize {
        self.index.tensors.get("token_embd.weight").and_then(|table| table.shape.get(1)).copied().unwrap_or(1)
    }

    fn weight(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        let metadata = self.settings.metadata;
        let tensor = self.index.tensors.get(name);
        let tensor = tensor.ok_or_else(|| metadata.invalid(format!("tensor {name:?} is missing")))?;
        let mut shape = tensor.shape.clone();
        shape.resize(shape.len().max(2), 1);
        if shape[..2] != [columns, rows] || shape[2..].iter().any(|&length| length != 1) {
            let name = &tensor.name;
            let problem =
                format!("tensor {name:?} has the shape {shape:?}, but the settings call for {:?}", [columns, rows]);
            return Err(metadata.invalid(problem));
        }
        Ok(*self.weights.entry(name.to_owned()).or_insert_with(|| {
            self.origins.push(Origin { name: tensor.name.clone(), part: tensor.part, offset: tensor.offset });
            self.graph.weight(tensor.dtype, rows, columns)
        }))
    }
}
