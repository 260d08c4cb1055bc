//! Turns a tensor index into a graph. Each architecture is one short file that names no backend.

mod config;
mod gemma3;
mod glm4moe;
mod granite;
mod lfm2;
mod llama;
mod mixture;
mod net;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen3;
mod rope;
mod rope_options;
mod settings;
mod tensors;

use std::sync::Arc;

use net::Net;
pub use rope_options::{RopeOptions, RopeScaling};

use crate::{Error, Result, format::Index, graph::Value, network::Network};

/// Builds a model up to its logits, which it returns.
type Architecture = fn(&mut Net<'_>) -> Result<Value>;

const ARCHITECTURES: &[(&str, Architecture)] = &[
    ("gemma3", gemma3::build),
    ("glm4moe", glm4moe::build),
    ("granite", granite::build),
    ("granitemoe", granite::build),
    ("lfm2", lfm2::build),
    ("llama", llama::build),
    ("mistral3", llama::build),
    ("olmoe", olmoe::build),
    ("phi3", phi3::build),
    ("qwen2", qwen2::build),
    ("qwen3", qwen3::build),
    ("qwen3moe", qwen3::build),
];

pub(crate) fn build(index: &Index, rope: &RopeOptions) -> Result<Network> {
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
    // Some ternary models are stored so. Their tensors have the usual names and shapes, so only this key tells.
    if metadata.get::<usize>("prism.hadamard.version")?.is_some() {
        return unsupported("weights rotated by prism.hadamard.* are not supported; use another model");
    }
    let Some(&(name, build)) = ARCHITECTURES.iter().find(|(known, _)| *known == name) else {
        let known: Vec<_> = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
        return unsupported(&format!("the architecture {name:?} is not supported; use one of: {}", known.join(", ")));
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
