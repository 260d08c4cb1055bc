//! Refuses a model or an option that needs more than a device says it has.

use std::collections::BTreeSet;

use crate::{
    Result,
    backend::{Backend, CacheType},
    error::require,
    graph::{Graph, Value, WeightUse},
    network::Network,
};

pub(super) fn check(backend: &dyn Backend, network: &Network, cache_type: CacheType) -> Result<()> {
    let device = &backend.capabilities().name;
    require!(backend.supports_cache(cache_type), "{device} has no {cache_type:?} cache; choose another cache type");
    // Sampling adds this to the model's own operations.
    let graph = network.graph.then_top_k(1);
    let is_for_device = |&value: &Value| !matches!(graph.describe(value).weights, WeightUse::FileTable);
    for value in graph.values().filter(is_for_device) {
        require!(
            backend.supports_op(&graph.node(value).op),
            "{device} cannot compute {}, as this {} model needs it; choose another device or model",
            describe(&graph, value),
            network.architecture
        );
    }
    Ok(())
}

fn describe(graph: &Graph, value: Value) -> String {
    let name = graph.describe(value).name;
    let formats = BTreeSet::from_iter(graph.node(value).op.weights().iter().map(|weight| weight.dtype.name()));
    match formats.is_empty() {
        true => name.to_owned(),
        false => format!("{name} with weights in {}", Vec::from_iter(formats).join(" and ")),
    }
}
