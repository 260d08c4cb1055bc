//! Decides what goes where. A pure function of tensor sizes, device budgets and options.

mod fit;
mod pack;
mod report;
mod split;

use std::{ops::Range, sync::Arc};

pub(crate) use fit::place;
pub(crate) use pack::{Packing, cut_rows, padded_bytes};
pub use report::{DevicePlan, Plan, Rung};

use crate::{
    backend::{Backend, CacheType},
    graph::Weight,
};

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
    /// Whether the budget is only what is free, which weights that are used in place may exceed.
    pub waived: bool,
}

pub(crate) struct Placement {
    pub sizes: Sizes,
    /// The devices that have work, in the order that a step visits them.
    pub shares: Vec<Share>,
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

/// One device's part of the model.
pub(crate) struct Share {
    /// Its place among the devices that were offered.
    pub device: usize,
    pub room: Room,
    pub sections: Range<usize>,
    pub on_device: Vec<Weight>,
    pub on_host: Vec<Weight>,
    pub weight_bytes: usize,
    pub cache_bytes: usize,
    pub scratch_bytes: usize,
    /// Rows that the last layer leaves for the output head.
    pub hidden_bytes: usize,
}

impl Share {
    pub fn backend(&self) -> &dyn Backend {
        &*self.room.backend
    }

    /// Everything but the weights.
    fn state_bytes(&self) -> usize {
        let slack = self.backend().capabilities().allocator_slack;
        self.cache_bytes.saturating_add(self.scratch_bytes + self.hidden_bytes + slack)
    }

    fn device_bytes(&self) -> usize {
        self.state_bytes().saturating_add(self.weight_bytes)
    }
}

impl Placement {
    /// Each weight counts once, however many devices read it.
    pub fn host_bytes(&self) -> usize {
        let weights: std::collections::BTreeSet<_> = self.shares.iter().flat_map(|share| &share.on_host).collect();
        weights.into_iter().map(Weight::bytes).sum()
    }
}
