//! A placement as its users see it.

use std::{fmt, ops::Range};

use serde::Serialize;

use super::Placement;
use crate::{HostCompute, LoadMode, SplitMode, graph::Weight, network::Network};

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
    /// How the weights are read. Never `Auto`.
    pub mode: LoadMode,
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
    /// The four above, for all sessions, and the allocator's slack.
    pub total_bytes: usize,
    /// What the total may not exceed.
    pub budget_bytes: usize,
    /// Weights that it reads in host memory.
    pub host_weight_bytes: usize,
    /// How much of that it reaches without a copy by the processor. Known once the model is loaded.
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
        mode: LoadMode,
        rungs: Vec<(Rung, String)>,
        computes: &[HostCompute],
    ) -> Self {
        let devices =
            placement.devices.iter().zip(rungs).zip(computes).map(|((placed, (rung, reason)), &host_compute)| {
                DevicePlan {
                    device: placed.device,
                    name: placed.backend().capabilities().name.clone(),
                    layers: placed.sections.start.saturating_sub(1)..(placed.sections.end - 1).min(network.layers()),
                    weight_bytes: placed.weight_bytes,
                    cache_bytes: placed.cache_bytes,
                    scratch_bytes: placed.workspace_bytes(),
                    expert_cache_bytes: placed.offload.expert_cache_bytes,
                    total_bytes: placed.device_bytes(),
                    budget_bytes: placed.budget.bytes,
                    host_weight_bytes: placed.in_ram().map(Weight::bytes).sum(),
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
            host_bytes: placement.host_bytes(),
            split_mode: if placement.is_tensor_split { SplitMode::Tensor } else { SplitMode::Layer },
            split_reason: placement.reason.clone(),
            exchanges: match placement.is_tensor_split {
                true => network.blocks().filter(|block| block.all_reduce.is_some()).count(),
                false => placement.devices.len() - 1,
            },
            devices: devices.collect(),
        }
    }
}
