//! The copies that bring weights from host memory into a stream or a cache.

use std::ops::Range;

use super::{cache::ExpertSlot, caches::ExpertCaches};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Shard, Transfer},
    graph::{Experts, Weight},
};

/// Device memory with slots for some experts.
pub(super) struct Stacks(Vec<(Weight, Buffer)>);

impl Stacks {
    pub fn new(experts: Experts, memory: &Buffer) -> Result<Self> {
        let mut stacks = Vec::new();
        let mut used = 0;
        for stack in experts.stacks() {
            stacks.push((stack, memory.slice(used, stack.bytes())?));
            used += stack.bytes().next_multiple_of(BUFFER_ALIGNMENT);
        }
        Ok(Self(stacks))
    }

    pub fn bind(&self, bindings: &mut Bindings) {
        for (stack, buffer) in &self.0 {
            bindings.weights.insert(stack.id, vec![Shard::new(0..stack.rows, buffer.clone())]);
        }
    }
}

/// Copies some of the `hosted` experts, whose stacks are in `sources`, to their slots.
pub(super) fn expert_transfers(
    hosted: &Experts,
    sources: &[Vec<Shard>],
    arrivals: &[ExpertSlot],
    Stacks(targets): &Stacks,
) -> Result<Vec<Transfer>> {
    let mut transfers = Vec::new();
    for ((stack, shards), (_, target)) in hosted.stacks().into_iter().zip(sources).zip(targets) {
        let rows = stack.rows / hosted.count;
        let bytes = stack.bytes() / hosted.count;
        for &ExpertSlot { expert, slot } in arrivals {
            let to = target.slice(slot * bytes, bytes)?;
            transfers.extend(row_transfers(stack, shards, expert * rows..(expert + 1) * rows, &to)?);
        }
    }
    Ok(transfers)
}

/// Copies these `rows` of a weight, from whichever `shards` have them, to the start of `to`.
fn row_transfers(weight: Weight, shards: &[Shard], rows: Range<usize>, to: &Buffer) -> Result<Vec<Transfer>> {
    let width = weight.row_bytes();
    let mut transfers = Vec::new();
    for shard in shards {
        let shared = shard.rows.start.max(rows.start)..shard.rows.end.min(rows.end);
        if !shared.is_empty() {
            let from = shard.buffer.slice((shared.start - shard.rows.start) * width, shared.len() * width)?;
            transfers.push(Transfer::new(from, &to.slice((shared.start - rows.start) * width, shared.len() * width)?)?);
        }
    }
    Ok(transfers)
}

/// A weight that is copied into a stream for each step.
pub(super) struct StreamedWeight {
    pub weight: Weight,
    pub sources: Vec<Shard>,
    pub target: Buffer,
    /// For a stack of experts: the id of their gates.
    pub layer: Option<usize>,
}

/// What fills a stream for one step.
#[derive(Default)]
pub(super) struct Filling {
    pub across_bus: Vec<Transfer>,
    pub from_caches: Vec<Transfer>,
}

impl StreamedWeight {
    pub fn fill(&self, caches: &ExpertCaches, filling: &mut Filling) -> Result<()> {
        let Self { weight, sources, target, .. } = self;
        let part = |rows: &Range<usize>| target.slice(rows.start * weight.row_bytes(), rows.len() * weight.row_bytes());
        let mut first_lacking = 0;
        let mut lacking = Vec::new();
        if let Some(layer) = self.layer.and_then(|layer| caches.layers.get(&layer)) {
            let each = weight.rows / layer.hosted.count;
            let bytes = each * weight.row_bytes();
            let mut stacks = layer.hosted.stacks().into_iter().zip(&layer.stacks.0);
            let copies = stacks.find_map(|(stack, (_, copies))| (stack == *weight).then_some(copies));
            let mut held = Vec::from_iter(layer.cache.held());
            held.sort_by_key(|it| it.expert);
            for (ExpertSlot { expert, slot }, copies) in held.into_iter().filter_map(|it| Some((it, copies?))) {
                let rows = expert * each..(expert + 1) * each;
                filling.from_caches.push(Transfer::new(copies.slice(slot * bytes, bytes)?, &part(&rows)?)?);
                lacking.push(first_lacking..rows.start);
                first_lacking = rows.end;
            }
        }
        lacking.push(first_lacking..weight.rows);
        for rows in lacking {
            filling.across_bus.extend(row_transfers(*weight, sources, rows.clone(), &part(&rows)?)?);
        }
        Ok(())
    }
}
