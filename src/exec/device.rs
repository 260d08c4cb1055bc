//! One device's memory for an executor, from which its programs are made.

use std::sync::Arc;

use super::{
    LoadedModel, compiler::Compiler, host_store::HostStore, offload::Offload, programs::ProgramCache, states::States,
};
use crate::{
    Result,
    backend::{Bindings, Buffer},
    graph::Graph,
    load::Weights,
    plan::{DevicePlacement, Packing, StateLayout},
};

pub(super) struct DeviceState<'a> {
    pub placed: &'a DevicePlacement,
    pub offload: Arc<Offload>,
    pub states: Arc<States>,
    /// The residual stream, where the device has the head.
    pub hidden: Buffer,
    /// In a tensor split the stream goes back and forth between that and this.
    pub spare_hidden: Buffer,
    weights: &'a Weights,
    scratch: Buffer,
}

/// What a program reads and writes.
pub(super) struct Ends {
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
}

impl<'a> DeviceState<'a> {
    pub fn new(model: &'a LoadedModel, index: usize, layout: StateLayout) -> Result<Self> {
        let placed = &model.placement.devices[index];
        let backend = placed.backend();
        let limits = backend.capabilities();
        let graph = placed.graph();
        let scratch_bytes = placed.scratch_bytes + placed.offload.extra_scratch;
        let working = Packing::new([scratch_bytes, placed.hidden_bytes, placed.spare_hidden_bytes], limits.max_buffer);
        let working = working.allocate(|bytes| backend.allocate(bytes))?;
        let states = Arc::new(States::new(backend, &graph, layout, limits.max_binding, &placed.host_states)?);
        let compiler = Compiler::new(placed.budget.backend.clone(), &graph, states.clone())?;
        Ok(Self {
            placed,
            offload: Offload::new(placed, compiler, &model.weights[index], model.host_choices[index], &model.cpu)?,
            states,
            hidden: working[1].clone(),
            spare_hidden: working[2].clone(),
            weights: &model.weights[index],
            scratch: working[0].clone(),
        })
    }

    pub fn host_store(&self) -> HostStore {
        HostStore::new(self.placed.budget.backend.clone(), self.states.clone())
    }

    /// Programs for `graph`, which can run on each of `sides`.
    pub fn programs(&self, graph: Graph, sides: impl IntoIterator<Item = Ends>) -> ProgramCache {
        let layout = self.states.layout;
        let bindings = |Ends { inputs, outputs }: Ends| Bindings {
            weights: graph.weights().iter().map(|weight| (weight.id, self.weights[&weight.id].clone())).collect(),
            cache_type: layout.sizes.cache_type,
            inputs,
            outputs,
            ..Bindings::new(1, self.scratch.clone(), self.hidden.clone())
        };
        let sides = sides.into_iter().map(bindings).collect();
        ProgramCache::new(self.offload.clone(), layout, graph, sides)
    }
}
