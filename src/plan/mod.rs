//! Decides what goes where. It is a pure function of the network, of facts about the devices, and of the options:
//! it asks a backend only what that supports and how much scratch it needs, and measures and allocates nothing.

mod companion;
mod division;
mod estimate;
mod fit;
mod pack;
mod report;
mod sizes;
mod split;
mod strategy;
mod support;
mod time;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

pub(crate) use companion::Drafter;
pub(crate) use pack::{Packing, padded_bytes};
pub use report::{DevicePlan, Plan, Rung};
pub(crate) use sizes::{MOST_CHECKED_ROWS, PAGE_ROWS, Sizes, StateLayout, StateShape};
pub(crate) use strategy::place;
pub use time::SpeedEstimate;

use crate::{
    HostCompute,
    backend::{BUFFER_ALIGNMENT, Backend},
    graph::{Experts, Graph, Weight},
    network::Network,
};

/// Values that can wait in a device's memory between the parts of a step that reads host weights.
pub(crate) const SEGMENT_BUFFERS: usize = 4;
/// A step with more tokens than this streams experts, however many there are to spread them over.
pub(crate) const MOST_DECODED_TOKENS: usize = 256;

/// A device, and how much of its memory the model may use.
#[derive(Clone)]
pub(crate) struct DeviceBudget {
    pub backend: Arc<dyn Backend>,
    pub bytes: usize,
    /// How much of that a default context and a default cache of experts leave to other programs.
    pub headroom: usize,
    /// If they have been measured.
    pub speeds: Option<Speeds>,
}

/// In bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Speeds {
    /// At which a device reads its own memory.
    pub vram: f64,
    /// At which it copies from the host's.
    pub bus: f64,
    /// At which the CPU reads that.
    pub ram: f64,
}

/// All that a plan goes by, beside the network and the options.
pub(crate) struct Machine {
    pub devices: Vec<DeviceBudget>,
    pub host: HostBudget,
    /// How many times faster a tensor split decoded this model on these devices, if that has been measured.
    pub tensor_split_gain: Option<f64>,
}

/// How much host memory weights may take.
#[derive(Clone, Copy)]
pub(crate) struct HostBudget {
    pub budget: usize,
    /// Whether the budget is only what is free, which weights that can stay in their mapping may exceed.
    pub waived: bool,
}

pub(crate) struct Placement {
    pub sizes: Sizes,
    /// The devices that have work, in the order that a step visits them.
    pub devices: Vec<DevicePlacement>,
    pub is_tensor_split: bool,
    /// Whether the devices' speeds would have decided anything, had they been known.
    pub wants_speeds: bool,
    /// Why it is split this way.
    pub reason: String,
    pub estimate: SpeedEstimate,
    /// What the user would not expect.
    pub warnings: Vec<String>,
}

/// One device's part of the model.
#[derive(Clone)]
pub(crate) struct DevicePlacement {
    /// Its place among the devices that were offered.
    pub device: usize,
    pub budget: DeviceBudget,
    /// The whole model or, in a tensor split, this device's slice of it.
    pub network: Arc<Network>,
    pub sections: Range<usize>,
    pub on_device: Vec<Weight>,
    pub on_host: Vec<Weight>,
    /// Those of them that are read from their file, a few rows at a time, and so take no RAM.
    pub in_file: Vec<Weight>,
    pub weight_bytes: usize,
    pub cache_bytes: usize,
    /// The numbers of the states that are in host memory instead, and their bytes.
    pub host_states: Vec<usize>,
    pub host_cache_bytes: usize,
    pub scratch_bytes: usize,
    /// Rows that the last layer leaves for the output head.
    pub hidden_bytes: usize,
    /// As many again, in a tensor split.
    pub spare_hidden_bytes: usize,
    /// For the kernels to find pages in.
    pub page_list_bytes: usize,
    pub offload: OffloadSizes,
    /// The whole of a model that drafts for this one, if this device has that.
    pub draft: Option<Box<DevicePlacement>>,
    /// Of such a model: the weights that it need not load, each with the same one of the model that it drafts for.
    pub borrowed: Vec<(Weight, Weight)>,
    /// All but the weights is needed this many times.
    pub sessions: usize,
}

/// The device memory that serves weights in host memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct OffloadSizes {
    /// Each of the two buffers that they stream through.
    pub stream_bytes: usize,
    /// Each of the [`SEGMENT_BUFFERS`].
    pub segment_buffer_bytes: usize,
    /// What the scratch grows by, since the graph is cut.
    pub extra_scratch: usize,
    /// Experts that are cached for each layer, and the bytes of them all.
    pub cached_experts: usize,
    pub expert_cache_bytes: usize,
    /// Whether more memory would not make those caches larger.
    pub is_cache_whole: bool,
    /// The tables by which the device finds the cached experts.
    pub table_bytes: usize,
}

impl OffloadSizes {
    fn max(self, other: Self) -> Self {
        Self {
            stream_bytes: self.stream_bytes.max(other.stream_bytes),
            segment_buffer_bytes: self.segment_buffer_bytes.max(other.segment_buffer_bytes),
            extra_scratch: self.extra_scratch.max(other.extra_scratch),
            expert_cache_bytes: self.expert_cache_bytes.max(other.expert_cache_bytes),
            table_bytes: self.table_bytes.max(other.table_bytes),
            ..self
        }
    }

    fn workspace_bytes(&self) -> usize {
        2 * self.stream_bytes + SEGMENT_BUFFERS * self.segment_buffer_bytes + self.extra_scratch + self.table_bytes
    }
}

/// What `count` of these experts take, with each stack aligned.
pub(crate) fn slot_bytes(experts: &Experts, count: usize) -> usize {
    experts.resized(0, count).stacks().iter().map(|stack| stack.bytes().next_multiple_of(BUFFER_ALIGNMENT)).sum()
}

/// What the table of a cache of these experts takes.
pub(crate) fn table_bytes(experts: &Experts) -> usize {
    (4 * experts.total).next_multiple_of(BUFFER_ALIGNMENT)
}

impl DevicePlacement {
    pub fn backend(&self) -> &dyn Backend {
        &*self.budget.backend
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

    /// The matrices that it leaves in host memory.
    pub fn hosted_matrices(&self) -> Vec<Weight> {
        let graph = self.graph();
        graph.values().flat_map(|value| graph.factors(value)).filter(|&weight| self.hosts(weight)).collect()
    }

    /// What computes with those in decoding. `Auto` if only a measurement can tell.
    pub fn host_compute(&self, asked: HostCompute, is_pinned: impl Fn(Weight) -> bool) -> HostCompute {
        let hosted = self.hosted_matrices();
        match asked {
            _ if self.lives_on_host() => HostCompute::Gpu,
            HostCompute::Auto if hosted.is_empty() => HostCompute::Gpu,
            // Staging reads the weights too, and then they have still to cross the bus.
            HostCompute::Auto if !hosted.into_iter().all(is_pinned) => HostCompute::Cpu,
            // It reads the same RAM as the CPU, and needs no round trip through the host.
            HostCompute::Auto if self.is_unified() => HostCompute::Gpu,
            asked => asked,
        }
    }

    pub fn hosts(&self, weight: Weight) -> bool {
        self.on_host.binary_search(&weight).is_ok()
    }

    pub fn in_ram(&self) -> impl Iterator<Item = &Weight> {
        self.on_host.iter().filter(|weight| !self.in_file.contains(weight))
    }

    /// Activations and workspaces.
    fn workspace_bytes(&self) -> usize {
        let streams = self.hidden_bytes + self.spare_hidden_bytes;
        self.scratch_bytes + streams + self.page_list_bytes + self.offload.workspace_bytes()
    }

    pub fn device_bytes(&self) -> usize {
        let slack = self.backend().capabilities().allocator_slack;
        let session = [self.cache_bytes, self.offload.expert_cache_bytes]
            .into_iter()
            .fold(self.workspace_bytes(), usize::saturating_add);
        session
            .saturating_mul(self.sessions)
            .saturating_add(self.weight_bytes + slack)
            .saturating_add(self.draft_bytes())
    }

    fn draft_bytes(&self) -> usize {
        self.draft.as_ref().map_or(0, |draft| draft.device_bytes())
    }
}

impl Placement {
    /// The placement of the model that drafts for this one, and which of the devices has it.
    pub fn of_draft(&self) -> Option<(usize, Self)> {
        let (index, draft) =
            self.devices.iter().enumerate().find_map(|(index, it)| Some((index, it.draft.as_deref()?)))?;
        let placement = Self {
            devices: vec![draft.clone()],
            is_tensor_split: false,
            reason: String::new(),
            warnings: Vec::new(),
            ..*self
        };
        Some((index, placement))
    }

    /// Each weight counts once, however many devices read it.
    pub fn host_bytes(&self) -> usize {
        let weights: BTreeSet<_> = self.devices.iter().flat_map(DevicePlacement::in_ram).collect();
        weights.into_iter().map(Weight::bytes).sum()
    }

    /// Keys and values in host memory, for all sessions.
    fn host_cache_bytes(&self) -> usize {
        self.devices.iter().map(|placed| placed.host_cache_bytes.saturating_mul(placed.sessions)).sum()
    }

    /// Whether a card has weights streamed to it for each step of a prompt.
    fn streams(&self) -> bool {
        self.devices.iter().any(|placed| placed.offload.stream_bytes > 0 && !placed.is_unified())
    }

    /// Those of the weights that cannot stay in the source, which has them in another form.
    fn repacked_host_bytes(&self) -> usize {
        let of = |placed: &DevicePlacement| -> usize {
            let repacked = placed.on_host.iter().filter(|&&it| !placed.network.origin(it).is_in_source(it));
            repacked.map(Weight::bytes).sum()
        };
        self.devices.iter().map(of).sum()
    }
}
