//! Turns a tensor index into a graph. Each architecture is one short file that names no backend.

mod config;
mod llama;
mod net;
mod rope;

use std::{collections::BTreeMap, ops::Range};

use net::Net;

use crate::{
    Error, Result,
    format::Index,
    graph::{Graph, Weight},
};

type Architecture = fn(&mut Net<'_>) -> Result<()>;

const ARCHITECTURES: &[(&str, Architecture)] = &[("llama", llama::build)];

/// Where the bytes of a weight start.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub name: String,
    pub part: usize,
    pub offset: usize,
}

/// A model's graph, in sections between which a single value passes: the embedding, each layer,
/// and the output head.
pub(crate) struct Network {
    pub architecture: &'static str,
    pub graph: Graph,
    /// The first node of each section, and then the number of nodes.
    pub cuts: Vec<usize>,
    /// By weight id.
    pub origins: Vec<Origin>,
    /// For weights that may be cut only between heads, the rows in a head, by id.
    pub grains: BTreeMap<usize, usize>,
    pub trained_context: usize,
}

impl Network {
    pub fn build(index: &Index) -> Result<Self> {
        let metadata = &index.metadata;
        let name: &str = metadata.required("general.architecture")?;
        let unsupported = |problem: &str| Err(Error::unsupported(&metadata.file, problem));
        if metadata.get("general.type")? == Some("adapter") {
            return unsupported("this is a LoRA adapter, not a model; merge it into its base model first");
        }
        if name == "clip" {
            return unsupported("this is a vision projector, not a model; give the language model's file");
        }
        let Some(&(name, build)) = ARCHITECTURES.iter().find(|(known, _)| *known == name) else {
            let known: Vec<_> = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
            return unsupported(&format!(
                "the architecture {name:?} is not supported; use one of: {}",
                known.join(", ")
            ));
        };
        let mut net = Net::new(name, index)?;
        build(&mut net)?;
        net.finish()
    }

    pub fn layers(&self) -> usize {
        self.sections() - 2
    }

    pub fn sections(&self) -> usize {
        self.cuts.len() - 1
    }

    pub fn vocabulary(&self) -> usize {
        self.graph.output_width()
    }

    /// Columns of the value that passes between sections.
    pub fn width(&self) -> usize {
        self.graph.nodes()[self.cuts[1] - 1].width
    }

    /// A weight's shards start at multiples of this many rows.
    pub fn grain(&self, weight: Weight) -> usize {
        self.grains.get(&weight.id).copied().unwrap_or(1)
    }

    /// A run of sections, as a graph of its own.
    pub fn piece(&self, sections: Range<usize>) -> Graph {
        self.graph.slice(self.cuts[sections.start]..self.cuts[sections.end])
    }
}
