//! One device's memory for a session, from which its stages are made.

use std::{collections::BTreeMap, sync::Arc};

use super::{Engine, stage::Stage};
use crate::{
    Result,
    backend::{Bindings, Buffer, Cache},
    graph::Graph,
    load::Weights,
    offload::Offload,
    plan::{Packing, Share, Sizes},
};

pub(super) struct Lane<'a> {
    pub share: &'a Share,
    pub offload: Arc<Offload>,
    /// The residual stream, where the device has the head.
    pub hidden: Buffer,
    weights: &'a Weights,
    sizes: Sizes,
    scratch: Buffer,
    caches: BTreeMap<usize, Cache>,
}

impl<'a> Lane<'a> {
    pub fn new(engine: &'a Engine, index: usize) -> Result<Self> {
        let (share, sizes) = (&engine.placement.shares[index], engine.placement.sizes);
        let (backend, graph) = (share.backend(), share.graph());
        let caches = graph.caches().flat_map(|(_, heads)| [sizes.cache_bytes(heads); 2]);
        let items = [share.scratch_bytes + share.offload.extra_scratch, share.hidden_bytes].into_iter().chain(caches);
        let buffers =
            Packing::new(items, backend.capabilities().max_buffer).allocate(|bytes| backend.allocate(bytes))?;
        let cache = |((number, _), pair): (_, &[Buffer])| (number, Cache::new(pair[0].clone(), pair[1].clone()));
        Ok(Self {
            share,
            offload: Offload::new(share, engine.host_compute[index], &engine.cpu)?,
            hidden: buffers[1].clone(),
            weights: &engine.weights[index],
            sizes,
            scratch: buffers[0].clone(),
            caches: graph.caches().zip(buffers[2..].chunks(2)).map(cache).collect(),
        })
    }

    /// A stage that can run on each of `sides`: its inputs, and its outputs.
    pub fn stage(&self, graph: Graph, sides: impl IntoIterator<Item = (Vec<Buffer>, Vec<Buffer>)>) -> Stage {
        let bindings = |(inputs, outputs)| Bindings {
            tokens: 1,
            context: self.sizes.context,
            weights: graph.weights().iter().map(|weight| (weight.id, self.weights[&weight.id].clone())).collect(),
            caches: graph.caches().map(|(number, _)| (number, self.caches[&number].clone())).collect(),
            cache_type: self.sizes.cache_type,
            scratch: self.scratch.clone(),
            inputs,
            outputs,
        };
        let sides = sides.into_iter().map(bindings).collect();
        Stage::new(&self.offload, graph, sides)
    }
}
