//! Refuses a model or an option that needs more than a device says it has.

use std::collections::BTreeSet;

use crate::{
    Result,
    arch::Network,
    backend::{Backend, CacheType},
    error::require,
    graph::Op,
};

pub(super) fn check(backend: &dyn Backend, network: &Network, cache_type: CacheType) -> Result<()> {
    let device = &backend.capabilities().name;
    require!(backend.supports_cache(cache_type), "{device} has no {cache_type:?} cache; choose another cache type");
    // Sampling adds this to the model's own operations.
    for node in network.graph.then_top_k(1).nodes() {
        require!(
            backend.supports_op(&node.op),
            "{device} cannot compute {}, as this {} model needs it; choose another device or model",
            describe(&node.op),
            network.architecture
        );
    }
    Ok(())
}

fn describe(op: &Op) -> String {
    let formats = BTreeSet::from_iter(op.weights().iter().map(|weight| weight.dtype.name()));
    match formats.is_empty() {
        true => op.name().to_owned(),
        false => format!("{} with weights in {}", op.name(), Vec::from_iter(formats).join(" and ")),
    }
}
