//! Searches for the devices, context and batch with which a model fits.

use std::ops::Range;

use super::{DevicePlacement, HostBudget, PAGE_ROWS, Placement, Sizes, estimate::MemoryEstimate, split};
use crate::{
    Error, LoadOptions, Result,
    graph::State,
    network::{Network, by_shares},
    units::{MIB, Size},
};

const DEFAULT_BATCH: usize = 512;
/// Weights leave the devices before the default context drops below this.
const USEFUL_CONTEXT: usize = 4096;
/// The default context is a multiple of this, and the least that it shrinks to.
const CONTEXT_STEP: usize = 256;
/// Far beyond any model's, and small enough that a position is exact in an `f32`.
const MAX_CONTEXT: usize = 1 << 24;
/// Logits for many positions are computed this many bytes at a time.
const LOGIT_BYTES: usize = 16 * MIB;

pub(super) struct Planner<'a> {
    network: &'a Network,
    options: &'a LoadOptions,
    pub estimates: Vec<MemoryEstimate<'a>>,
    /// In a tensor split every device has every layer.
    is_tensor_split: bool,
    /// By estimate. Without them layers are shared by memory alone.
    pub speeds: Option<Vec<f64>>,
    /// The smallest binding of any device.
    binding: usize,
    most_context: usize,
    /// The layers at which a device's run may start or end.
    cuts: Vec<usize>,
    sizes: Sizes,
}

impl<'a> Planner<'a> {
    pub fn new(
        network: &'a Network,
        estimates: Vec<MemoryEstimate<'a>>,
        is_tensor_split: bool,
        options: &'a LoadOptions,
    ) -> Result<Self> {
        let binding = estimates.iter().map(|estimate| estimate.limits().max_binding).min().unwrap_or(usize::MAX);
        let batch = options.batch.unwrap_or(DEFAULT_BATCH);
        let mut bindable_context = MAX_CONTEXT;
        // Pages can lie in several bindings, but a ring cannot, and not every backend has pages.
        let mut most = MAX_CONTEXT;
        for estimate in &estimates {
            for &(_, state) in &estimate.states {
                let (width, rows) = match state {
                    State::Paged { width } | State::Keys { width } => (width, PAGE_ROWS),
                    State::Ring { width, window } => (width, window.saturating_add(batch)),
                    State::Recurrent { .. } => continue,
                };
                let bindable = binding / options.cache_type.row_bytes(width);
                bindable_context = bindable_context.min(bindable);
                most = if rows > bindable { most.min(bindable) } else { most };
            }
        }
        if !estimates.iter().all(|estimate| estimate.budget.backend.supports_batches()) {
            most = bindable_context;
        }
        if let Some(context) = options.context.filter(|&context| context > most) {
            let problem =
                format!("these devices can bind a KV cache of {most} positions, not {context}; lower the context size");
            return Err(Error::does_not_fit(problem));
        }
        // A model's angles for long contexts are a little worse for short ones, so they must be asked for.
        let trained = network.long.as_ref().map_or(network.trained_context, |(short, _)| *short);
        // A cache in several bindings is slower, so it must be asked for too.
        let most_context = bindable_context.min(trained);
        let context = options.context.unwrap_or(most_context.min(USEFUL_CONTEXT));
        let sequences = options.parallel;
        let sizes =
            Sizes { context, batch: 1, logit_rows: 1, cache_type: options.cache_type, sequences, bindable_context };
        let cuts = (0..=network.layers()).filter(|&layer| network.can_cut_before(layer)).collect();
        let mut it =
            Self { network, options, estimates, is_tensor_split, speeds: None, binding, most_context, cuts, sizes };
        it.set_batch(batch.min(context));
        Ok(it)
    }

    /// Whether these devices hold the model at a useful context, with no need of host memory.
    pub fn suffices(&self, devices: &[usize]) -> bool {
        self.arrange(devices, self.sizes.context).iter().all(|placed| self.is_content(placed))
    }

    /// Whether this device does so at the largest context that it could get.
    pub fn has_plenty(&self, device: usize) -> bool {
        let context = self.options.context.unwrap_or(self.most_context);
        self.arrange(&[device], context).iter().all(|placed| self.is_content(placed))
    }

    /// For each estimate, what all of its network takes at a useful context.
    pub fn demands(&self) -> Vec<usize> {
        self.estimates.iter().map(|estimate| estimate.demand(0..self.network.sections(), self.sizes)).collect()
    }

    /// Grows the context into spare memory, or shrinks it and the batch until the devices hold them.
    pub fn fit(mut self, devices: &[usize], host: HostBudget, reason: String) -> Result<Placement> {
        let options = self.options;
        if options.context.is_none() && self.suffices(devices) {
            let larger = (self.sizes.context..self.most_context).step_by(CONTEXT_STEP).chain([self.most_context]);
            let larger = Vec::from_iter(larger);
            // It must not push layers from a card to an integrated GPU.
            let in_ram = |placements: &[DevicePlacement]| {
                placements.iter().filter(|it| it.is_unified()).map(|it| it.sections.len()).sum::<usize>()
            };
            let before = in_ram(&self.arrange(devices, self.sizes.context));
            let fitting = larger.partition_point(|&context| {
                let placements = self.arrange(devices, context);
                self.leaves_room(&placements, host) && in_ram(&placements) <= before
            });
            self.sizes.context = larger[fitting.saturating_sub(1)];
        }
        let mut placements = self.arrange(devices, self.sizes.context);
        while let Some(placed) = placements.iter().find(|placed| placed.device_bytes() > placed.budget.bytes) {
            let can_shrink_context = options.context.is_none() && self.sizes.context > CONTEXT_STEP;
            let can_shrink_batch = options.batch.is_none() && self.sizes.batch > 1;
            match (can_shrink_context, can_shrink_batch) {
                (true, _) if !can_shrink_batch || placed.cache_bytes > placed.workspace_bytes() => {
                    self.sizes.context = (self.sizes.context / 2).max(CONTEXT_STEP)
                }
                (_, true) => self.set_batch(self.sizes.batch / 2),
                _ => return Err(device_overflow(placed, self.sizes, options)),
            }
            placements = self.arrange(devices, self.sizes.context);
        }
        let placement = Placement {
            sizes: self.sizes,
            devices: placements,
            is_tensor_split: self.is_tensor_split,
            wants_speeds: false,
            reason,
        };
        let in_ram = if host.waived { placement.repacked_host_bytes() } else { placement.host_bytes() };
        if in_ram > host.budget {
            return Err(Error::does_not_fit(format!(
                "{} of weights would stay in host memory, where the budget is {}; raise the host budget, add \
                 another device, lower the context size or use a smaller quantisation",
                Size(in_ram),
                Size(host.budget)
            )));
        }
        Ok(placement)
    }

    /// Takes the largest batch up to `wanted` whose values every device can bind.
    fn set_batch(&mut self, wanted: usize) {
        let widest = self.network.piece(0..self.network.sections() - 1).widest();
        self.sizes.batch = wanted.min(self.binding / (4 * widest + 128)).max(1);
        loop {
            let rows = LOGIT_BYTES.min(self.binding) / (4 * self.network.vocabulary());
            self.sizes.logit_rows = rows.clamp(1, self.sizes.batch);
            let too_large = self.estimates.iter_mut().map(|it| usize::from(!it.set_batch(self.sizes))).sum::<usize>();
            if too_large == 0 || self.sizes.batch == 1 {
                return;
            }
            self.sizes.batch /= 2;
        }
    }

    /// Whether more memory would be of no use to it. A cache of experts that has no given size could
    /// always grow.
    fn is_content(&self, placed: &DevicePlacement) -> bool {
        let estimate = self.estimates.iter().find(|estimate| estimate.device == placed.device);
        placed.device_bytes() <= placed.budget.bytes
            && estimate.is_some_and(|it| {
                !it.spills(placed) && (self.options.expert_cache.is_some() || !it.hosts_experts(placed))
            })
    }

    /// A default cache in RAM takes at most a quarter of what the weights leave, and one in an integrated
    /// GPU's heap half: that memory is taken from other programs too.
    fn leaves_room(&self, placements: &[DevicePlacement], host: HostBudget) -> bool {
        let in_ram: usize =
            placements.iter().filter(|placed| placed.lives_on_host()).map(|placed| placed.cache_bytes).sum();
        let weights: usize = placements.iter().flat_map(|placed| placed.in_ram()).map(|weight| weight.bytes()).sum();
        let is_modest = |placed: &DevicePlacement| {
            !placed.backend().capabilities().own_heap
                || placed.cache_bytes <= placed.budget.bytes.saturating_sub(placed.weight_bytes) / 2
        };
        placements.iter().all(|placed| self.is_content(placed) && is_modest(placed))
            && in_ram <= host.budget.saturating_sub(weights) / 4
    }

    /// The best placements for these estimates, which may overflow their devices.
    fn arrange(&self, devices: &[usize], context: usize) -> Vec<DevicePlacement> {
        let sizes = Sizes { context, ..self.sizes };
        let head = self.network.sections() - 1;
        let kept = self.options.gpu_layers.map(|kept| kept.min(self.network.layers()));
        if self.is_tensor_split {
            return self.estimates.iter().map(|estimate| estimate.settle(0..head + 1, sizes, kept)).collect();
        }
        let runs = self.divide(devices, sizes);
        // Each device keeps its share of the layers that the options allow, so that all VRAM is used.
        let counts = Vec::from_iter(runs.iter().map(|run| run.end.min(head).saturating_sub(run.start.max(1)) as f64));
        let kept = kept.map(|kept| by_shares(kept, &counts));
        let placements = runs.into_iter().enumerate().filter(|(_, run)| !run.is_empty());
        placements
            .map(|(i, run)| self.estimates[devices[i]].settle(run, sizes, kept.as_ref().map(|it| it[i].len())))
            .collect()
    }

    /// Each device's sections. The embedding goes with the first layer, and the head with the last.
    fn divide(&self, devices: &[usize], sizes: Sizes) -> Vec<Range<usize>> {
        let layers = self.network.layers();
        let sections = |run: Range<usize>| match run {
            _ if run.is_empty() => 0..0,
            Range { start, end } => start + usize::from(start > 0)..end + 1 + usize::from(end == layers),
        };
        let runs = match &self.options.tensor_split {
            Some(shares) => by_shares(layers, &Vec::from_iter(shares.iter().map(|&share| f64::from(share)))),
            None if devices.len() == 1 => vec![0..layers; 1],
            None => {
                let bins = devices.iter().map(|&device| {
                    let estimate = &self.estimates[device];
                    let capacity = self.estimates[device].budget.bytes as f64;
                    let speed = self.speeds.as_ref().map_or(capacity, |speeds| speeds[device]);
                    split::Bin { capacity, speed, elastic: estimate.limits().unified_memory }
                });
                let bytes = |bin: usize, run| self.estimates[devices[bin]].demand(sections(run), sizes);
                split::by_capacity(layers, &Vec::from_iter(bins), bytes)
            }
        };
        // Layers that share a cache stay together.
        let cut_near = |layer: usize| self.cuts.iter().copied().min_by_key(|cut| cut.abs_diff(layer)).unwrap_or(layer);
        runs.into_iter().map(|run| sections(cut_near(run.start)..cut_near(run.end))).collect()
    }
}

fn device_overflow(placed: &DevicePlacement, sizes: Sizes, options: &LoadOptions) -> Error {
    let remedies = [
        (options.gpu_layers.is_some(), "lower the number of GPU layers"),
        (options.context.is_some(), "lower the context size"),
        (options.batch.is_some(), "lower the batch size"),
        (options.sessions > 1, "plan for fewer sessions"),
        (options.parallel > 1, "run fewer sequences in parallel"),
        (options.expert_cache.is_some(), "shrink the expert cache"),
        (options.tensor_split.is_some(), "change the tensor split"),
        (!options.vram_budget.is_empty(), "raise the VRAM budget"),
        (true, "choose another device"),
    ];
    let remedies: Vec<_> = remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect();
    let weights = placed.weight_bytes + placed.offload.expert_cache_bytes;
    Error::does_not_fit(format!(
        "{} needs {} (weights {}, KV cache for {} positions {}, scratch {}) and has {}; {}",
        placed.backend().capabilities().name,
        Size(placed.device_bytes()),
        Size(weights),
        sizes.context,
        Size(placed.cache_bytes),
        Size(placed.device_bytes() - weights - placed.cache_bytes),
        Size(placed.budget.bytes),
        remedies.join(", or ")
    ))
}
