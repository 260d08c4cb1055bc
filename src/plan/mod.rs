//! Decides what goes where, from tensor sizes, device budgets and speeds, and options.

mod fit;
mod ledger;
mod pack;
mod report;
mod slice;
mod split;
mod strategy;
mod support;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

pub(crate) use pack::{Packing, cut_rows, padded_bytes};
pub use report::{DevicePlan, Plan, Rung};
pub(crate) use strategy::{SPEED_KEY, place, split_key};

use crate::{
    arch::Network,
    backend::{BUFFER_ALIGNMENT, Backend, CacheType},
    graph::{Experts, Graph, Heads, Value, Weight},
};

/// Values that can wait in a device's memory between the parts of a step that reads host weights.
pub(crate) const PORTS: usize = 4;

/// A device, and how much of its memory the model may use.
#[derive(Clone)]
pub(crate) struct Room {
    pub backend: Arc<dyn Backend>,
    pub budget: usize,
}

/// How much host memory weights may take.
#[derive(Clone, Copy)]
pub(crate) struct HostRoom {
    pub budget: usize,
    /// Whether the budget is only what is free, which weights that can stay in their mapping may exceed.
    pub waived: bool,
}

pub(crate) struct Placement {
    pub sizes: Sizes,
    /// The devices that have work, in the order that a step visits them.
    pub shares: Vec<Share>,
    /// In a tensor split, the values of which each device computes a part. Otherwise none.
    pub joints: Vec<Value>,
    /// Why it is split this way.
    pub reason: String,
}

/// What a session is sized for.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub context: usize,
    pub batch: usize,
    /// Positions whose logits are computed at once.
    pub logit_rows: usize,
    pub cache_type: CacheType,
}

impl Sizes {
    /// Bytes of a batch of rows of this width, aligned.
    pub fn batch_bytes(&self, width: usize) -> usize {
        (4 * self.batch * width).next_multiple_of(BUFFER_ALIGNMENT)
    }

    /// Bytes of one layer's keys, and of its values.
    pub fn cache_bytes(&self, heads: Heads) -> usize {
        heads.cache_rows(self.context, self.batch) * self.cache_type.row_bytes(heads.cache_width())
    }
}

/// One device's part of the model.
pub(crate) struct Share {
    /// Its place among the devices that were offered.
    pub device: usize,
    pub room: Room,
    /// The whole model or, in a tensor split, this device's slice of it.
    pub network: Arc<Network>,
    pub sections: Range<usize>,
    pub on_device: Vec<Weight>,
    pub on_host: Vec<Weight>,
    pub weight_bytes: usize,
    pub cache_bytes: usize,
    pub scratch_bytes: usize,
    /// Rows that the last layer leaves for the output head.
    pub hidden_bytes: usize,
    pub offload: OffloadSizes,
    /// All but the weights is needed this many times.
    pub sessions: usize,
}

/// The device memory that serves weights in host memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct OffloadSizes {
    /// Each of the two buffers that they stream through.
    pub stream_bytes: usize,
    /// Each of the [`PORTS`].
    pub port_bytes: usize,
    /// What the scratch grows by, since the graph is cut.
    pub extra_scratch: usize,
    /// Experts that are cached for each layer, and the bytes of them all.
    pub cached_experts: usize,
    pub expert_cache_bytes: usize,
}

impl OffloadSizes {
    fn max(self, other: Self) -> Self {
        Self {
            stream_bytes: self.stream_bytes.max(other.stream_bytes),
            port_bytes: self.port_bytes.max(other.port_bytes),
            extra_scratch: self.extra_scratch.max(other.extra_scratch),
            cached_experts: self.cached_experts.max(other.cached_experts),
            expert_cache_bytes: self.expert_cache_bytes.max(other.expert_cache_bytes),
        }
    }

    fn workspace_bytes(&self) -> usize {
        2 * self.stream_bytes + PORTS * self.port_bytes + self.extra_scratch
    }
}

/// What `count` of these experts take, with each stack aligned.
pub(crate) fn slot_bytes(experts: &Experts, count: usize) -> usize {
    experts.resized(0, count).stacks().iter().map(|stack| stack.bytes().next_multiple_of(BUFFER_ALIGNMENT)).sum()
}

impl Share {
    pub fn backend(&self) -> &dyn Backend {
        &*self.room.backend
    }

    pub fn is_unified(&self) -> bool {
        self.backend().capabilities().unified_memory
    }

    /// Whether the device has no memory apart from the host's, as the CPU has not.
    pub fn lives_on_host(&self) -> bool {
        self.is_unified() && !self.backend().capabilities().own_heap
    }

    pub fn graph(&self) -> Graph {
        self.network.piece(self.sections.clone())
    }

    pub fn hosts(&self, weight: Weight) -> bool {
        self.on_host.binary_search(&weight).is_ok()
    }

    /// Activations and workspaces.
    fn workspace_bytes(&self) -> usize {
        self.scratch_bytes + self.hidden_bytes + self.offload.workspace_bytes()
    }

    pub fn device_bytes(&self) -> usize {
        let slack = self.backend().capabilities().allocator_slack;
        let session = [self.cache_bytes, self.offload.expert_cache_bytes]
            .into_iter()
            .fold(self.workspace_bytes(), usize::saturating_add);
        session.saturating_mul(self.sessions).saturating_add(self.weight_bytes + slack)
    }
}

impl Placement {
    /// Each weight counts once, however many devices read it.
    pub fn host_bytes(&self) -> usize {
        let weights: BTreeSet<_> = self.shares.iter().flat_map(|share| &share.on_host).collect();
        weights.into_iter().map(Weight::bytes).sum()
    }

    /// Those of them that are some columns of a tensor, and so cannot stay where the source has them.
    fn repacked_host_bytes(&self) -> usize {
        let of = |share: &Share| -> usize {
            let repacked = share.on_host.iter().filter(|&&it| share.network.origin(it).stride != it.row_bytes());
            repacked.map(Weight::bytes).sum()
        };
        self.shares.iter().map(of).sum()
    }
}
