//! A placement as its users see it.

use std::{fmt, ops::Range};

use serde::Serialize;

use super::{DevicePlacement, Placement, SpeedEstimate};
use crate::{
    HostCompute, LoadMode, SplitMode,
    graph::{Weight, WeightUse},
    network::Network,
};

/// Where a model goes, and what it takes there. Caches and scratch are those of one session.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Positions in a session.
    pub context: usize,
    /// Positions that the model was trained for.
    pub trained_context: usize,
    /// Tokens of a prompt in one step.
    pub batch: usize,
    /// How the weights are read: `Mmap` whenever some that are in RAM stay in the file's mapping. Never `Auto`.
    pub mode: LoadMode,
    /// Weights that are used from the file's mapping for as long as the model lives.
    pub mapped_bytes: usize,
    /// Weights that stay in host memory, each counted once.
    pub host_bytes: usize,
    /// How the model is divided among the devices. Never `Auto`.
    pub split_mode: SplitMode,
    /// Why it is divided so.
    pub split_reason: String,
    /// How often the devices exchange activations for one token.
    pub exchanges: usize,
    /// The devices that have work, in the order that a step visits them.
    pub devices: Vec<DevicePlan>,
    /// How fast it should run.
    pub estimate: SpeedEstimate,
    /// What is worse than the options would lead one to expect, each with a remedy.
    pub warnings: Vec<String>,
}

/// One device's part of a [`Plan`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DevicePlan {
    /// Its place among the selected devices.
    pub device: usize,
    /// Its name.
    pub name: String,
    /// The layers that it computes, or has a part of.
    pub layers: Range<usize>,
    /// Weights in its own memory.
    pub weight_bytes: usize,
    /// The KV cache of its layers.
    pub cache_bytes: usize,
    /// Activations and workspaces.
    pub scratch_bytes: usize,
    /// Recently used experts, of those in host memory.
    pub expert_cache_bytes: usize,
    /// All that a draft model or a prediction block takes here.
    pub draft_bytes: usize,
    /// Those above, for all sessions, and the allocator's slack.
    pub total_bytes: usize,
    /// What the total may not exceed.
    pub budget_bytes: usize,
    /// Weights that it reads in host memory.
    pub host_weight_bytes: usize,
    /// The layers whose experts are among those.
    pub host_expert_layers: Vec<usize>,
    /// How many experts of each of them it caches.
    pub cached_experts: usize,
    /// The layers that have other matrices among those.
    pub host_matrix_layers: Vec<usize>,
    /// The layers whose KV cache is in host memory.
    pub host_cache_layers: Vec<usize>,
    /// What those caches take there.
    pub host_cache_bytes: usize,
    /// How much of its weights in host memory it reaches without a copy by the processor. Known once the model is loaded.
    #[serde(skip)]
    pub pinned_bytes: Option<usize>,
    /// What computes with those weights in decoding. Not `Auto` once the model is loaded.
    pub host_compute: HostCompute,
    /// Whether host memory is as fast as its own memory.
    pub unified_memory: bool,
    /// How it reaches host memory.
    pub rung: Rung,
    /// Why it is not on a better rung.
    pub reason: String,
}

/// How a device reaches weights in host memory, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Rung {
    /// It imports the caller's bytes or the file's mapping.
    InPlace,
    /// It imports a region that the bytes are read into, and that all devices share.
    Shared,
    /// The bytes go through host memory that it allocated itself.
    Staged,
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InPlace => "in-place",
            Self::Shared => "shared",
            Self::Staged => "staged",
        })
    }
}

impl Plan {
    pub(crate) fn new(
        network: &Network,
        placement: &Placement,
        (mode, mapped_bytes): (LoadMode, usize),
        rungs: Vec<(Rung, String)>,
        computes: &[HostCompute],
    ) -> Self {
        let devices =
            placement.devices.iter().zip(rungs).zip(computes).map(|((placed, (rung, reason)), &host_compute)| {
                let [host_expert_layers, host_matrix_layers, host_cache_layers] = layers_on_host(placed);
                DevicePlan {
                    device: placed.device,
                    name: placed.backend().capabilities().name.clone(),
                    layers: placed.sections.start.saturating_sub(1)..(placed.sections.end - 1).min(network.layers()),
                    weight_bytes: placed.weight_bytes,
                    cache_bytes: placed.cache_bytes,
                    scratch_bytes: placed.workspace_bytes(),
                    expert_cache_bytes: placed.offload.expert_cache_bytes,
                    draft_bytes: placed.draft_bytes(),
                    total_bytes: placed.device_bytes(),
                    budget_bytes: placed.budget.bytes,
                    host_weight_bytes: placed.in_ram().map(Weight::bytes).sum(),
                    host_expert_layers,
                    cached_experts: placed.offload.cached_experts,
                    host_matrix_layers,
                    host_cache_layers,
                    host_cache_bytes: placed.host_cache_bytes,
                    pinned_bytes: None,
                    host_compute,
                    unified_memory: placed.is_unified(),
                    rung,
                    reason,
                }
            });
        Self {
            context: placement.sizes.context,
            trained_context: network.trained_context,
            batch: placement.sizes.batch,
            mode,
            mapped_bytes,
            host_bytes: placement.host_bytes(),
            split_mode: if placement.is_tensor_split { SplitMode::Tensor } else { SplitMode::Layer },
            split_reason: placement.reason.clone(),
            exchanges: match placement.is_tensor_split {
                true => network.blocks().filter(|block| block.all_reduce.is_some()).count(),
                false => placement.devices.len() - 1,
            },
            devices: devices.collect(),
            estimate: placement.estimate,
            warnings: placement.warnings.clone(),
        }
    }
}

/// The layers that have experts there, other matrices, and keys and values.
fn layers_on_host(placed: &DevicePlacement) -> [Vec<usize>; 3] {
    let mut layers = [const { Vec::new() }; 3];
    for section in placed.sections.start.max(1)..placed.sections.end.min(placed.network.head()) {
        let piece = placed.network.piece(section..section + 1);
        let is_hosted_matrix = |it: WeightUse| matches!(it, WeightUse::Matrix(weight) if placed.hosts(weight));
        let found = [
            piece.mixtures().any(|experts| placed.hosts(experts.gate)),
            piece.descriptions().any(|it| is_hosted_matrix(it.weights)),
            piece.states().any(|(number, _)| placed.host_states.contains(&number)),
        ];
        layers.iter_mut().zip(found).filter(|(_, found)| *found).for_each(|(layers, _)| layers.push(section - 1));
    }
    layers
}
