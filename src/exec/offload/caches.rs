//! A device's caches of experts: their memory, the tables by which it finds them, and the copies that refill them.
//!
//! The host learns a step's routes after the step. It then takes some experts out of the tables, and copies others
//! into their slots during the next step, which does not read those. The step after that has them.

use std::collections::BTreeMap;

use super::{
    Traffic,
    cache::{ExpertCache, ExpertSlot},
    streaming::{Stacks, expert_transfers},
    uploader::Uploader,
};
use crate::{
    DType, Result,
    backend::{Bindings, Buffer, Shard, Transfer},
    graph::{CachedExperts, Experts, MAX_EXPERTS, Weight},
    load::Weights,
    plan::{DevicePlacement, Packing, slot_bytes, table_bytes},
};

/// Refills may add this share of a token's picks to what crosses the bus.
const REFILLED_SHARE: usize = 4;
/// Of a prompt's tokens only the last count. Earlier ones have next to no weight in a score.
const NOTED_TOKENS: usize = 128;

/// The routes that one mixture took in a step, in host memory.
#[derive(Clone)]
pub(super) struct RouteLog {
    /// The id of its gates.
    pub layer: usize,
    pub routes: Buffer,
    pub picks: usize,
    pub is_decoding: bool,
    /// Whether the device read the misses across the bus.
    pub reads_in_place: bool,
}

pub(super) struct CachedLayer {
    pub cache: ExpertCache,
    pub hosted: Experts,
    sources: Vec<Vec<Shard>>,
    pub copies: CachedExperts,
    pub memory: Buffer,
    pub stacks: Stacks,
    /// On the device, and where the host writes it.
    table: Buffer,
    staged_table: Buffer,
}

pub(super) struct ExpertCaches {
    /// By the id of the experts' gates.
    pub layers: BTreeMap<usize, CachedLayer>,
    uploader: Uploader,
    /// Of the last step, until they have been read.
    unread: Vec<RouteLog>,
    /// How many steps begin before the copies under way are waited for.
    steps_to_arrival: Option<usize>,
    tables_changed: bool,
}

/// What the caches missed in a step of decoding.
#[derive(Default)]
pub(super) struct Misses {
    pub bytes: usize,
    pub layers: usize,
}

impl ExpertCaches {
    pub fn new(placed: &DevicePlacement, weights: &Weights) -> Result<Self> {
        let backend = placed.backend();
        let graph = placed.graph();
        let most = placed.offload.cached_experts;
        let mixtures = Vec::from_iter(graph.mixtures().filter(|experts| most > 0 && placed.hosts(experts.gate)));
        let pack = |bytes: &dyn Fn(&Experts) -> usize| {
            Packing::new(mixtures.iter().map(bytes), backend.capabilities().max_buffer)
        };
        let memories = pack(&|it| slot_bytes(it, it.count.min(most))).allocate(|bytes| backend.allocate(bytes))?;
        let tables = pack(&table_bytes).allocate(|bytes| backend.allocate(bytes))?;
        let staged_tables = pack(&table_bytes).allocate(|bytes| backend.allocate_host(bytes))?;

        // One graph reads both the copies and the originals, so they need ids of their own.
        let first_id = graph.weights().last().map_or(0, |weight| weight.id + 1);
        let mut layers = BTreeMap::new();
        for (index, &hosted) in mixtures.iter().enumerate() {
            let slots = hosted.count.min(most);
            let experts = hosted.resized(MAX_EXPERTS, slots).map_stacks(|it| Weight { id: first_id + it.id, ..it });
            let table = Weight { id: 2 * first_id + index, dtype: DType::F32, rows: 1, columns: hosted.total };
            let layer = CachedLayer {
                cache: ExpertCache::new(hosted.count, slots),
                hosted,
                sources: hosted.stacks().iter().map(|stack| weights[&stack.id].clone()).collect(),
                copies: CachedExperts { experts, table },
                memory: memories[index].clone(),
                stacks: Stacks::new(experts, &memories[index])?,
                table: tables[index].slice(0, table.bytes())?,
                staged_table: staged_tables[index].slice(0, table.bytes())?,
            };
            layers.insert(hosted.gate.id, layer);
        }
        let uploader = Uploader::new(placed.budget.backend.clone());
        Ok(Self { layers, uploader, unread: Vec::new(), steps_to_arrival: None, tables_changed: true })
    }

    pub fn carried(&self) -> usize {
        self.uploader.carried
    }

    /// Adds the copies and the tables to `bindings`.
    pub fn bind(&self, bindings: &mut Bindings) {
        for CachedLayer { copies, stacks, table, .. } in self.layers.values() {
            stacks.bind(bindings);
            bindings.weights.insert(copies.table.id, vec![Shard::new(0..1, table.clone())]);
        }
    }

    /// After `refill`, and before a step that reads the caches.
    pub fn begin_step(&mut self) -> Result<()> {
        match &mut self.steps_to_arrival {
            Some(0) => return self.end_filling(),
            Some(steps) => *steps -= 1,
            None => {}
        }
        Ok(())
    }

    /// The copies that bring the device's tables up to date. They must be made before the next call.
    pub fn table_updates(&mut self) -> Result<Vec<Transfer>> {
        if !std::mem::take(&mut self.tables_changed) {
            return Ok(Vec::new());
        }
        self.layers.values().map(CachedLayer::table_update).collect()
    }

    /// `logs` are the step's, or `None` if it failed.
    pub fn end_step(&mut self, logs: Option<Vec<RouteLog>>) {
        self.tables_changed |= logs.is_none();
        self.unread = logs.unwrap_or_default();
    }

    /// Reads the last step's routes, if that has not been done, and starts to copy what they call for.
    pub fn refill(&mut self, traffic: &mut Traffic) -> Result<Misses> {
        let logs = std::mem::take(&mut self.unread);
        let mut misses = Misses::default();
        if logs.is_empty() {
            return Ok(misses);
        }
        let is_cold = !self.layers.values().all(|layer| layer.cache.is_settled());
        for log in &logs {
            let Some(layer) = self.layers.get_mut(&log.layer) else { continue };
            let step = layer.note(log)?;
            let bytes = (step.expert_lookups - step.expert_hits) * layer.hosted.bytes_each();
            *traffic += Traffic { uploaded_bytes: if log.reads_in_place { bytes } else { 0 }, ..step };
            if log.is_decoding {
                misses.bytes += bytes;
                misses.layers += 1;
            }
        }
        // The earlier copies have had a whole step.
        self.end_filling()?;
        let mut transfers = Vec::new();
        for log in &logs {
            let Some(layer) = self.layers.get_mut(&log.layer) else { continue };
            // Any expert is of more use than a free slot, unless it may have to come from the disk.
            let is_pinned = layer.sources.iter().flatten().all(|shard| shard.buffer.is_pinned());
            let arrivals = layer.cache.admit(log.picks.div_ceil(REFILLED_SHARE), is_pinned);
            transfers.extend(expert_transfers(&layer.hosted, &layer.sources, &arrivals, &layer.stacks)?);
        }
        if !transfers.is_empty() {
            self.tables_changed = true;
            // A cold cache gains most from each, so the next step is better off waiting for these.
            self.steps_to_arrival = Some(if is_cold { 0 } else { 1 });
            self.uploader.send(&transfers).inspect_err(|_| self.abandon_filling())?;
        }
        Ok(misses)
    }

    fn end_filling(&mut self) -> Result<()> {
        if self.steps_to_arrival.is_some() {
            self.uploader.finish().inspect_err(|_| self.abandon_filling())?;
            self.layers.values_mut().for_each(|layer| layer.cache.end_filling(true));
            self.steps_to_arrival = None;
            self.tables_changed = true;
        }
        Ok(())
    }

    fn abandon_filling(&mut self) {
        // The failure that led here is the one to report.
        let _ = self.uploader.finish();
        self.layers.values_mut().for_each(|layer| layer.cache.end_filling(false));
        self.steps_to_arrival = None;
    }
}

impl CachedLayer {
    fn table_update(&self) -> Result<Transfer> {
        let mut table = Vec::from_iter((0..self.hosted.total).map(|expert| expert as f32));
        for ExpertSlot { expert, slot } in self.cache.held() {
            table[self.hosted.first + expert] = (self.copies.experts.first + slot) as f32;
        }
        self.staged_table.host()?.write()?.copy_from_slice(bytemuck::cast_slice(&table));
        Transfer::new(self.staged_table.clone(), &self.table)
    }

    /// Returns the step's lookups and hits, in which an expert counts once.
    fn note(&mut self, log: &RouteLog) -> Result<Traffic> {
        let routes: Vec<[f32; 2]> = bytemuck::pod_collect_to_vec(&log.routes.host()?.read()?);
        let mut in_slot = vec![None; self.copies.experts.count];
        self.cache.held().for_each(|it| in_slot[it.slot] = Some(it.expert));
        // A route names a slot, one of the layer's experts here, or one on another device.
        let expert_of = |&[_, number]: &[f32; 2]| match (number as usize).checked_sub(self.copies.experts.first) {
            Some(slot) => in_slot.get(slot).copied().flatten(),
            None => (number as usize).checked_sub(self.hosted.first).filter(|&expert| expert < self.hosted.count),
        };
        let mut is_wanted = vec![false; self.hosted.count];
        routes.iter().filter_map(expert_of).for_each(|expert| is_wanted[expert] = true);
        for token in routes[routes.len().saturating_sub(NOTED_TOKENS * log.picks)..].chunks(log.picks) {
            self.cache.note(token.iter().filter_map(expert_of));
        }
        Ok(Traffic {
            uploaded_bytes: 0,
            expert_lookups: is_wanted.iter().filter(|&&wanted| wanted).count(),
            expert_hits: in_slot.iter().flatten().filter(|&&expert| is_wanted[expert]).count(),
        })
    }
}
