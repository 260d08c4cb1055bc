//! Turns a tensor index into a graph. Each architecture is one short file that names no backend.

mod config;
mod gemma3;
mod granite;
mod llama;
mod net;
mod olmoe;
mod origin;
mod phi3;
mod qwen2;
mod qwen3;
mod rope;
mod rope_options;
mod settings;
mod tensors;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use net::Net;
pub(crate) use origin::{Origin, Run};
pub use rope_options::{RopeOptions, RopeScaling};

use crate::{
    Error, Result,
    format::Index,
    graph::{Grains, Graph, Value, Weight},
};

/// Builds a model up to its logits, which it returns.
type Architecture = fn(&mut Net<'_>) -> Result<Value>;

const ARCHITECTURES: &[(&str, Architecture)] = &[
    ("gemma3", gemma3::build),
    ("granite", granite::build),
    ("granitemoe", granite::build),
    ("llama", llama::build),
    ("mistral3", llama::build),
    ("olmoe", olmoe::build),
    ("phi3", phi3::build),
    ("qwen2", qwen2::build),
    ("qwen3", qwen3::build),
    ("qwen3moe", qwen3::build),
];

/// A model's graph, in sections between which a single value passes: the embedding, each layer,
/// and the output head.
#[derive(Clone)]
pub(crate) struct Network {
    pub architecture: &'static str,
    pub graph: Graph,
    /// The first node of each section, and then the number of nodes.
    pub cuts: Vec<usize>,
    /// By weight id.
    pub origins: BTreeMap<usize, Origin>,
    /// For weights that may be cut only between heads or experts, the rows in one, by id.
    pub grains: Grains,
    pub trained_context: usize,
    /// Beyond this context, the same model with other angles.
    pub long: Option<(usize, Arc<Network>)>,
}

impl Network {
    pub fn build(index: &Index, rope: &RopeOptions) -> Result<Self> {
        rope.check()?;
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
        let variant = |long| {
            let mut net = Net::new(name, index, rope, long)?;
            build(&mut net)?;
            Ok::<_, Error>((net.short_context, net.finish()?))
        };
        let (short_context, mut network) = variant(false)?;
        if let Some(context) = short_context {
            network.long = Some((context, Arc::new(variant(true)?.1)));
        }
        Ok(network)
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

    pub fn weight_bytes(&self) -> usize {
        self.graph.weights().iter().map(Weight::bytes).sum()
    }

    /// A weight's shards start at multiples of this many rows.
    pub fn grain(&self, weight: Weight) -> usize {
        self.grains.of(weight)
    }

    /// A run of sections, as a graph of its own.
    pub fn piece(&self, sections: Range<usize>) -> Graph {
        let (start, last) = (self.cuts[sections.start], Value(self.cuts[sections.end] - 1));
        self.graph.extract(&[last], |value| usize::from(value.index() < start)).0
    }

    pub fn origin(&self, weight: Weight) -> &Origin {
        &self.origins[&weight.id]
    }
}
