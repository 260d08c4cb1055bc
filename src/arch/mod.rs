//! Turns a tensor index into a graph. Each architecture is one short file that names no backend.

mod attention;
mod config;
mod deepseek2;
mod gemma3;
mod gemma4;
mod glm4moe;
mod gpt_oss;
mod granite;
mod lfm2;
mod linear;
mod llama;
mod mixture;
mod muse_glimmer;
mod nemotron_h;
mod net;
mod ngrams;
mod norms;
mod olmoe;
mod phi3;
mod prediction;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen4exp;
mod recipes;
mod recurrent;
mod rope;
mod rope_options;
mod settings;
mod smollm3;
mod tensors;

use std::sync::Arc;

use net::Net;
pub(crate) use prediction::build as build_prediction_block;
pub use rope_options::{RopeOptions, RopeScaling};

use crate::{
    Error, Result,
    format::{Index, Naming},
    graph::Value,
    network::Network,
    source::Opened,
};

/// Builds a model up to its logits, which it returns.
type Build = fn(&mut Net<'_>) -> Result<Value>;

/// GGUF's names for each, and how folders store it.
const ARCHITECTURES: &[(&[&str], Build, &[Naming])] = &[
    (&["deepseek2"], deepseek2::build, deepseek2::FOLDERS),
    (&["gemma2", "gemma3"], gemma3::build, gemma3::FOLDERS),
    (&["gemma4"], gemma4::build, gemma4::FOLDERS),
    (&["glm4moe"], glm4moe::build, glm4moe::FOLDERS),
    (&["gpt-oss"], gpt_oss::build, gpt_oss::FOLDERS),
    (&["granite", "granitemoe"], granite::build, granite::FOLDERS),
    (&["lfm2"], lfm2::build, lfm2::FOLDERS),
    (&["llama", "mistral3"], llama::build, llama::FOLDERS),
    (&["muse-glimmer"], muse_glimmer::build, muse_glimmer::FOLDERS),
    (&["nemotron_h", "nemotron_h_moe"], nemotron_h::build, nemotron_h::FOLDERS),
    (&["olmoe", "minimax-m2"], olmoe::build, olmoe::FOLDERS),
    (&["phi3"], phi3::build, phi3::FOLDERS),
    (&["qwen2"], qwen2::build, qwen2::FOLDERS),
    (&["qwen3", "qwen3moe"], qwen3::build, qwen3::FOLDERS),
    (&["qwen35", "qwen35moe", "qwen3next"], qwen35::build, qwen35::FOLDERS),
    (&["qwen4exp"], qwen4exp::build, qwen4exp::FOLDERS),
    (&["smollm3"], smollm3::build, smollm3::FOLDERS),
];

/// Reads the headers of a model's files.
pub(crate) fn read_index(source: Opened) -> Result<Index> {
    Index::read(source, &Vec::from_iter(ARCHITECTURES.iter().flat_map(|(_, _, folders)| *folders)))
}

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
    let known = || ARCHITECTURES.iter().flat_map(|&(names, build, _)| names.iter().map(move |&name| (name, build)));
    let Some((name, build)) = known().find(|&(known, _)| known == name) else {
        let known = Vec::from_iter(known().map(|(name, _)| name));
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
