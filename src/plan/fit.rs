//! Searches for the devices, context and batch with which a model fits.

use super::{
    DevicePlacement, HostBudget, PAGE_ROWS, Placement, Sizes,
    division::Division,
    estimate::{Concessions, Kind, MemoryEstimate},
    time,
};
use crate::{
    Error, LoadOptions, Result, Speculation,
    graph::State,
    network::Network,
    units::{MIB, Size},
};

const DEFAULT_BATCH: usize = 512;
/// Streamed weights cross the bus once a step, however large. In the order of preference.
const STREAMING_BATCHES: [usize; 3] = [2048, 4096, DEFAULT_BATCH];
/// Another way to place a model must save this share of the estimated time, so that noise decides nothing.
const CLEAR_SAVING: f64 = 0.03;
/// With less than this in RAM, no choice among those ways is worth a second of measuring.
const WORTH_MEASURING: usize = 256 * MIB;
/// Matrices leave the devices before the default context drops below this.
const USEFUL_CONTEXT: usize = 4096;
/// And experts, which cost much less in RAM, before it drops below what an agent needs.
const AGENT_CONTEXT: usize = 16_384;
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
            for &(_, state) in estimate.states.values() {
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
        let has_card = estimates.iter().any(|estimate| !estimate.limits().unified_memory);
        let useful = if has_card && network.graph.mixtures().next().is_some() { AGENT_CONTEXT } else { USEFUL_CONTEXT };
        let context = options.context.unwrap_or(most_context.min(useful));
        let has_drafts = options.speculation != Speculation::None;
        let sizes = Sizes {
            context,
            batch: 1,
            logit_rows: 1,
            cache_type: options.cache_type,
            sequences: options.parallel,
            is_for_engine: options.for_engine || options.parallel > 1 || has_drafts,
            has_drafts,
            bindable_context,
        };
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
        self.estimates
            .iter()
            .map(|estimate| estimate.demand(0..self.network.sections(), self.sizes, Kind::Table))
            .collect()
    }

    /// The placement that should be fastest. There is a choice only if weights must be streamed.
    pub fn fit(mut self, devices: &[usize], host: HostBudget, reason: String) -> Result<Placement> {
        let Sizes { context, batch, .. } = self.sizes;
        let mut concessions = Concessions::default();
        let plain = match self.fit_with(devices, host, concessions, [context, batch]) {
            Err(refusal) if self.options.context.is_some() => {
                concessions.kv_cache = true;
                self.fit_with(devices, host, concessions, [context, batch]).or(Err(refusal))?
            }
            plain => plain?,
        };
        if !plain.streams() {
            return Ok(Placement { reason, ..plain });
        }

        let batches = if self.options.batch.is_some() { vec![batch] } else { STREAMING_BATCHES.to_vec() };
        let may_cache_all = self.options.expert_cache.is_none()
            && self.options.gpu_layers.is_none()
            && plain.devices.iter().any(|placed| self.estimate_of(placed).hosts_experts(placed));
        let mut best: Option<Placement> = None;
        for all_experts in [false, true].into_iter().filter(|&all_experts| may_cache_all || !all_experts) {
            for &batch in &batches {
                let fitted = self.fit_with(devices, host, Concessions { all_experts, ..concessions }, [context, batch]);
                // Experts that had room on a card must not end up on the disk. Nor is a batch worth any context.
                let is_sound = |it: &Placement| {
                    (!all_experts || it.host_bytes() <= host.budget / 8 * 7)
                        && it.sizes.context >= plain.sizes.context.min(context)
                };
                let Some(candidate) = fitted.ok().filter(is_sound) else { continue };
                let to_beat =
                    best.as_ref().map_or(f64::INFINITY, |best| (1.0 - CLEAR_SAVING) * best.estimate.seconds_a_turn());
                if candidate.estimate.seconds_a_turn() < to_beat {
                    best = Some(candidate);
                }
            }
        }
        let lacks_speeds = plain.devices.iter().any(|placed| placed.budget.speeds.is_none());
        let wants_speeds = lacks_speeds && plain.host_bytes() >= WORTH_MEASURING;
        Ok(Placement { reason, wants_speeds, ..best.unwrap_or(plain) })
    }

    /// Grows the context into spare memory, or shrinks it and the batch until the devices hold them.
    fn fit_with(
        &mut self,
        devices: &[usize],
        host: HostBudget,
        concessions: Concessions,
        [context, batch]: [usize; 2],
    ) -> Result<Placement> {
        let options = self.options;
        self.estimates.iter_mut().for_each(|estimate| estimate.concessions = concessions);
        self.sizes.context = context;
        if batch.min(context) != self.sizes.batch {
            self.set_batch(batch.min(context));
        }
        if options.context.is_none() {
            self.choose_context(devices, host);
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
        let timed = placements.iter().map(|placed| (self.estimate_of(placed), placed));
        let placement = Placement {
            sizes: self.sizes,
            estimate: time::estimate(&Vec::from_iter(timed), self.sizes, self.is_tensor_split, options.host_compute),
            devices: placements,
            is_tensor_split: self.is_tensor_split,
            wants_speeds: false,
            reason: String::new(),
            warnings: Vec::new(),
        };
        check_host(&placement, host)?;
        Ok(Placement { warnings: warnings(&placement, host, options), ..placement })
    }

    fn choose_context(&mut self, devices: &[usize], host: HostBudget) {
        if !self.suffices(devices) {
            let spills_matrices = |it: &Self| {
                let placements = it.arrange(devices, it.sizes.context);
                placements.iter().any(|placed| it.estimate_of(placed).spilled(placed, Kind::Matrix) > 0)
            };
            while self.sizes.context > USEFUL_CONTEXT && spills_matrices(self) {
                self.sizes.context = (self.sizes.context / 2).max(USEFUL_CONTEXT);
            }
            return;
        }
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

    fn estimate_of(&self, placed: &DevicePlacement) -> &MemoryEstimate<'a> {
        // They are in the order of their devices.
        &self.estimates[self.estimates.partition_point(|estimate| estimate.device < placed.device)]
    }

    /// Whether more memory would be of no use to it.
    fn is_content(&self, placed: &DevicePlacement) -> bool {
        let estimate = self.estimate_of(placed);
        let could_cache_more =
            estimate.hosts_experts(placed) && self.options.expert_cache.is_none() && !placed.offload.is_cache_whole;
        placed.device_bytes() <= placed.budget.bytes && estimate.spilled(placed, Kind::Table) == 0 && !could_cache_more
    }

    /// A default cache in RAM takes at most a quarter of what the weights leave, and one in an integrated
    /// GPU's heap half: that memory is taken from other programs too. A card keeps its headroom.
    fn leaves_room(&self, placements: &[DevicePlacement], host: HostBudget) -> bool {
        let in_ram = placements
            .iter()
            .map(|placed| if placed.lives_on_host() { placed.cache_bytes } else { placed.host_cache_bytes });
        let weights: usize = placements.iter().flat_map(|placed| placed.in_ram()).map(|weight| weight.bytes()).sum();
        let is_modest = |placed: &DevicePlacement| match placed.backend().capabilities().own_heap {
            true => placed.cache_bytes <= placed.budget.bytes.saturating_sub(placed.weight_bytes) / 2,
            false => placed.device_bytes().saturating_add(placed.budget.headroom) <= placed.budget.bytes,
        };
        placements.iter().all(|placed| self.is_content(placed) && is_modest(placed))
            && in_ram.sum::<usize>() <= host.budget.saturating_sub(weights) / 4
    }

    /// The best placements for these estimates, which may overflow their devices.
    fn arrange(&self, devices: &[usize], context: usize) -> Vec<DevicePlacement> {
        let sizes = Sizes { context, ..self.sizes };
        let kept_layers = self.options.gpu_layers.map(|kept| kept.min(self.network.layers()));
        if self.is_tensor_split {
            return self.estimates.iter().map(|it| it.settle(0..self.network.sections(), sizes, kept_layers)).collect();
        }
        let estimates = devices.iter().map(|&device| &self.estimates[device]).collect();
        let speeds = self.speeds.as_ref().map(|speeds| devices.iter().map(|&device| speeds[device]).collect());
        Division { estimates, speeds, cuts: &self.cuts, sizes, kept_layers }.place(self.options.tensor_split.as_deref())
    }
}

fn check_host(placement: &Placement, host: HostBudget) -> Result<()> {
    let weights = if host.waived { placement.repacked_host_bytes() } else { placement.host_bytes() };
    let in_ram = weights.saturating_add(placement.host_cache_bytes());
    if in_ram <= host.budget {
        return Ok(());
    }
    let what = if in_ram > weights { "weights and KV cache" } else { "weights" };
    Err(Error::does_not_fit(format!(
        "{} of {what} would stay in host memory, where the budget is {}; raise the host budget, add another device, \
         lower the context size or use a smaller quantisation",
        Size(in_ram),
        Size(host.budget)
    )))
}

fn warnings(placement: &Placement, host: HostBudget, options: &LoadOptions) -> Vec<String> {
    let Sizes { batch, context, .. } = placement.sizes;
    let mut warnings = Vec::new();
    let in_ram = placement.host_bytes().saturating_add(placement.host_cache_bytes());
    if in_ram > host.budget {
        warnings.push(format!(
            "{} are to stay in RAM, of which {} is free, so weights will be read from the disk again and again; use a \
             smaller quantisation, or add another device",
            Size(in_ram),
            Size(host.budget)
        ));
    }
    if let Some(asked) = options.batch.filter(|&asked| asked.min(context) > batch) {
        warnings.push(format!("the batch size is {batch}, not {asked}: a device cannot allocate or bind more at once"));
    }
    if !options.host_kv_cache && placement.host_cache_bytes() > 0 {
        warnings.push(format!(
            "{} of the KV cache do not fit in VRAM, and are read across the bus; lower the context size, or choose a \
             smaller cache type",
            Size(placement.host_cache_bytes())
        ));
    }
    warnings
}

fn device_overflow(placed: &DevicePlacement, sizes: Sizes, options: &LoadOptions) -> Error {
    let remedies = [
        (options.gpu_layers.is_some(), "lower the number of GPU layers"),
        (options.context.is_some(), "lower the context size"),
        (options.batch.is_some(), "lower the batch size"),
        (options.sessions > 1, "plan for fewer sessions"),
        (options.parallel > 1, "run fewer sequences in parallel"),
        (placed.draft.is_some(), "draft without a model"),
        (options.expert_cache.is_some(), "shrink the expert cache"),
        (options.tensor_split.is_some(), "change the tensor split"),
        (!options.vram_budget.is_empty(), "raise the VRAM budget"),
        (true, "choose another device"),
    ];
    let remedies: Vec<_> = remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect();
    let weights = placed.weight_bytes + placed.offload.expert_cache_bytes + placed.draft_bytes();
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
