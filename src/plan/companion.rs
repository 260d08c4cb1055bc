//! A model that drafts for the planned one. It lies whole on the device with the output head, which waits for it.

use std::{ops::Range, sync::Arc};

use super::{
    DevicePlacement, Sizes,
    estimate::{Kind, MemoryEstimate},
};
use crate::{LoadOptions, Result, graph::Weight, network::Network};

/// What is to draft.
#[derive(Clone)]
pub(crate) struct Drafter {
    pub network: Arc<Network>,
    /// Whether it is a prediction block, whose embedding and output matrix are the model's own.
    pub is_block: bool,
    /// Whether it is to be left out if it cannot be had, or would slow the model down.
    pub is_optional: bool,
}

pub(super) struct Companion<'a> {
    pub estimate: MemoryEstimate<'a>,
    /// Its weights that the planned model has too, each with that one's.
    twins: Vec<(Weight, Weight)>,
}

impl<'a> Companion<'a> {
    /// On the device of `host`.
    pub fn new(drafter: &Drafter, host: &MemoryEstimate<'_>, options: &'a LoadOptions) -> Result<Self> {
        let estimate = MemoryEstimate::new(host.device, &host.budget, drafter.network.clone(), false, options)?;
        let shared = |network: &Network| {
            let named = network.graph.weights().into_iter().map(|weight| (network.origin(weight).name.clone(), weight));
            let is_shared =
                |name: &str| ["token_embd.", "output.", "embed_tokens.", "lm_head."].iter().any(|it| name.contains(it));
            Vec::from_iter(
                named.filter(|(name, weight)| is_shared(name) && weight.rows == drafter.network.vocabulary()),
            )
        };
        let theirs = if drafter.is_block { shared(&host.network) } else { Vec::new() };
        let twins = shared(&drafter.network).into_iter().filter_map(|(name, ours)| {
            let (_, twin) =
                theirs.iter().find(|(other, twin)| *other == name && Weight { id: ours.id, ..*twin } == ours)?;
            Some((ours, *twin))
        });
        Ok(Self { estimate, twins: twins.collect() })
    }

    /// Beside these `sections` of the planned model.
    pub fn place(&self, host: &MemoryEstimate<'_>, sections: &Range<usize>, sizes: Sizes) -> DevicePlacement {
        let is_at_hand = |&(_, twin): &(Weight, Weight)| host.used_in(sections).any(|item| item.weights[0] == twin);
        let mut placed = self.estimate.empty(sizes);
        placed.borrowed = self.twins.iter().copied().filter(is_at_hand).collect();
        let all = placed.sections.clone();
        for item in self.estimate.items_in(&all) {
            if placed.borrowed.iter().all(|(ours, _)| *ours != item.weights[0]) {
                // A token reads one row of a table, which is not worth a card's memory.
                let stays = item.kind == Kind::Vector || item.kind <= Kind::Experts && !placed.lives_on_host();
                item.put(&mut placed, stays);
            }
        }
        placed.on_device.sort();
        placed.on_host.sort();
        placed
    }
}
