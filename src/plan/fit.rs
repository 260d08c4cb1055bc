//! Searches for the devices, context and batch with which a model fits.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{HostRoom, Placement, Room, Share, Sizes, padded_bytes, split};
use crate::{
    Error, LoadOptions, Result,
    arch::Network,
    backend::BUFFER_ALIGNMENT,
    error::require,
    graph::{MAX_TOP_K, Weight},
    units::{MIB, Size},
};

const DEFAULT_BATCH: usize = 512;
/// Weights leave the devices before the default context drops below this.
const USEFUL_CONTEXT: usize = 4096;
/// The default context is a multiple of this, and the least that it shrinks to.
const CONTEXT_STEP: usize = 256;
/// Logits for many positions are computed this many bytes at a time.
const LOGIT_BYTES: usize = 16 * MIB;

pub(crate) fn place(network: &Network, rooms: &[Room], host: HostRoom, options: &LoadOptions) -> Result<Placement> {
    check_options(rooms, options)?;
    options.cache_type.check(&network.graph)?;
    let mut planner = Planner::new(network, rooms, options)?;
    let most_context = planner.most_context()?;
    let mut context = options.context.unwrap_or(most_context.min(USEFUL_CONTEXT));
    planner.set_batch(options.batch.unwrap_or(DEFAULT_BATCH).min(context));

    let all = Vec::from_iter(0..rooms.len());
    // An integrated GPU can hold anything, so it must not be the one card if there are others.
    let alone = all.iter().filter(|&&it| options.tensor_split.is_none() && !planner.unified(it)).map(|&it| vec![it]);
    let devices = alone.into_iter().find(|device| planner.holds_all(&planner.arrange(device, context))).unwrap_or(all);

    let mut placement = planner.arrange(&devices, context);
    if options.context.is_none() && planner.holds_all(&placement) {
        let larger = Vec::from_iter((context..most_context).step_by(CONTEXT_STEP).chain([most_context]));
        let fitting = larger.partition_point(|&context| planner.leaves_room(&planner.arrange(&devices, context), host));
        placement = planner.arrange(&devices, larger[fitting.saturating_sub(1)]);
    }
    while let Some(share) = placement.shares.iter().find(|share| share.device_bytes() > share.room.budget) {
        let can_shrink_context = options.context.is_none() && context > CONTEXT_STEP;
        let can_shrink_batch = options.batch.is_none() && planner.batch > 1;
        match (can_shrink_context, can_shrink_batch) {
            (true, _) if !can_shrink_batch || share.cache_bytes > share.scratch_bytes => {
                context = (context / 2).max(CONTEXT_STEP)
            }
            (_, true) => planner.set_batch(planner.batch / 2),
            _ => return Err(device_overflow(share, placement.sizes, options)),
        }
        placement = planner.arrange(&devices, context);
    }
    if placement.host_bytes() > host.budget && !host.waived {
        return Err(Error::DoesNotFit(format!(
            "{} of weights would stay in host memory, where the budget is {}; raise --host-budget, add a --device, \
             lower --ctx-size or use a smaller quantisation",
            Size(placement.host_bytes()),
            Size(host.budget)
        )));
    }
    Ok(placement)
}

fn check_options(rooms: &[Room], options: &LoadOptions) -> Result<()> {
    require!(!rooms.is_empty(), "a model needs at least one device");
    require!(options.context != Some(0), "--ctx-size must be at least 1");
    require!(options.batch != Some(0), "--batch-size must be at least 1");
    if let Some(shares) = &options.tensor_split {
        let (given, devices) = (shares.len(), rooms.len());
        require!(
            given == devices,
            "--tensor-split has {given} shares for {devices} selected devices; give one for each"
        );
        let valid =
            shares.iter().all(|share| share.is_finite() && *share >= 0.0) && shares.iter().any(|share| *share > 0.0);
        require!(valid, "--tensor-split needs shares of zero or more, and at least one above zero");
    }
    Ok(())
}

fn device_overflow(share: &Share, sizes: Sizes, options: &LoadOptions) -> Error {
    let remedies = [
        (options.gpu_layers.is_some(), "lower or drop --n-gpu-layers"),
        (options.context.is_some(), "lower --ctx-size"),
        (options.batch.is_some(), "lower --batch-size"),
        (options.tensor_split.is_some(), "change --tensor-split"),
        (!options.vram_budget.is_empty(), "raise --vram-budget"),
        (true, "choose another --device"),
    ];
    let remedies: Vec<_> = remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect();
    Error::DoesNotFit(format!(
        "{} needs {} (weights {}, KV cache for {} positions {}, scratch {}) and has {}; {}",
        share.backend().capabilities().name,
        Size(share.device_bytes()),
        Size(share.weight_bytes),
        sizes.context,
        Size(share.cache_bytes),
        Size(share.state_bytes() - share.cache_bytes),
        Size(share.room.budget),
        remedies.join(", or ")
    ))
}

struct Section {
    weights: BTreeSet<Weight>,
    /// Bytes of one position's keys, for each cache.
    cache_rows: Vec<usize>,
}

struct Planner<'a> {
    network: &'a Network,
    rooms: &'a [Room],
    options: &'a LoadOptions,
    sections: Vec<Section>,
    /// The smallest binding of any device.
    binding: usize,
    batch: usize,
    logit_rows: usize,
    /// For each device, its scratch and the padded size of each weight.
    scratch: Vec<usize>,
    padded: Vec<BTreeMap<usize, usize>>,
}

impl<'a> Planner<'a> {
    fn new(network: &'a Network, rooms: &'a [Room], options: &'a LoadOptions) -> Result<Self> {
        let section = |index| {
            let piece = network.piece(index..index + 1);
            let cache_rows =
                piece.caches().map(|(_, heads)| options.cache_type.row_bytes(heads.cache_width())).collect();
            Section { weights: piece.weights(), cache_rows }
        };
        let mut padded = Vec::new();
        for device in rooms.iter().map(|room| room.backend.capabilities()) {
            let sizes = network.graph.weights().into_iter().map(|weight| {
                let (name, grain) = (&network.origin(weight).name, network.grain(weight));
                if (grain * weight.row_bytes()).max(4 * weight.rows) > device.max_shard() {
                    return Err(Error::DoesNotFit(format!(
                        "{} cannot bind tensor {name:?}; choose another --device",
                        device.name
                    )));
                }
                Ok((weight.id, padded_bytes(weight, grain, device.max_shard())))
            });
            padded.push(sizes.collect::<Result<_>>()?);
        }
        let binding = rooms.iter().map(|room| room.backend.capabilities().max_binding).min().unwrap_or(usize::MAX);
        let sections = (0..network.sections()).map(section).collect();
        Ok(Self { network, rooms, options, sections, binding, batch: 1, logit_rows: 1, scratch: Vec::new(), padded })
    }

    fn unified(&self, device: usize) -> bool {
        self.rooms[device].backend.capabilities().unified_memory
    }

    /// The largest default context. A cache must fit one binding.
    fn most_context(&self) -> Result<usize> {
        let widest = self.sections.iter().flat_map(|section| &section.cache_rows).max();
        let most = (self.binding / widest.unwrap_or(&1)).min(1 << 24);
        if let Some(context) = self.options.context.filter(|&context| context > most) {
            let problem =
                format!("these devices can bind a KV cache of {most} positions, not {context}; lower --ctx-size");
            return Err(Error::DoesNotFit(problem));
        }
        Ok(most.min(self.network.trained_context))
    }

    /// Takes the largest batch up to `wanted` whose values every device can bind.
    fn set_batch(&mut self, wanted: usize) {
        let (network, head) = (self.network, self.network.sections() - 1);
        let bodies = [network.piece(0..head), network.piece(head - 1..head), network.piece((head - 1).min(2)..head)];
        let logits = network.piece(head..head + 1);
        let top_k = logits.then_top_k(MAX_TOP_K.min(network.vocabulary()));
        let widest = bodies[0].nodes().iter().map(|node| node.width).max().unwrap_or(1);
        self.batch = wanted.min(self.binding / (4 * widest + 128)).max(1);
        loop {
            self.logit_rows = (LOGIT_BYTES.min(self.binding) / (4 * network.vocabulary())).clamp(1, self.batch);
            let programs =
                || bodies.iter().map(|body| (body, self.batch)).chain([(&logits, self.logit_rows), (&top_k, 1)]);
            let scratch =
                |room: &Room| programs().map(|(graph, tokens)| room.backend.scratch_bytes(graph, tokens)).max();
            self.scratch = self.rooms.iter().filter_map(scratch).collect();
            let fits = |(room, &bytes): (&Room, _)| bytes <= room.backend.capabilities().max_buffer;
            if self.batch == 1 || self.rooms.iter().zip(&self.scratch).all(fits) {
                return;
            }
            self.batch /= 2;
        }
    }

    /// Whether it fits with nothing on the host that the options did not put there.
    fn holds_all(&self, placement: &Placement) -> bool {
        placement.shares.iter().all(|share| {
            let chosen = share.on_host.is_empty() || self.options.gpu_layers.is_some() || self.unified(share.device);
            chosen && share.device_bytes() <= share.room.budget
        })
    }

    /// A default cache in RAM takes at most a quarter of what the weights leave.
    fn leaves_room(&self, placement: &Placement, host: HostRoom) -> bool {
        let in_ram = placement.shares.iter().filter(|share| self.unified(share.device)).map(|share| share.cache_bytes);
        self.holds_all(placement) && in_ram.sum::<usize>() <= host.budget.saturating_sub(placement.host_bytes()) / 4
    }

    /// The best placement on these devices, which may overflow them.
    fn arrange(&self, devices: &[usize], context: usize) -> Placement {
        let runs = self.divide(devices, context);
        let layers = |run: &Range<usize>| run.end.min(self.sections.len() - 1).saturating_sub(run.start.max(1));
        // Each device keeps its share of the layers that the options allow, so that all VRAM is used.
        let counts: Vec<_> = runs.iter().map(|run| layers(run) as f64).collect();
        let kept = self.options.gpu_layers.map(|kept| split::by_shares(kept.min(self.network.layers()), &counts));
        let shares = runs.into_iter().enumerate().filter(|(_, run)| !run.is_empty());
        let shares =
            shares.map(|(i, run)| self.settle(devices[i], run, context, kept.as_ref().map(|kept| kept[i].len())));
        let sizes =
            Sizes { context, batch: self.batch, logit_rows: self.logit_rows, cache_type: self.options.cache_type };
        Placement { sizes, shares: shares.collect() }
    }

    /// Each device's sections. The embedding goes with the first layer, and the head with the last.
    fn divide(&self, devices: &[usize], context: usize) -> Vec<Range<usize>> {
        let layers = self.network.layers();
        let sections = |run: Range<usize>| match run {
            _ if run.is_empty() => 0..0,
            Range { start, end } => start + usize::from(start > 0)..end + 1 + usize::from(end == layers),
        };
        let bytes = |bin: usize, run| {
            let share = self.share(devices[bin], sections(run), context);
            let weights = self.weights(share.sections.clone()).into_iter().map(|it| self.padded[devices[bin]][&it.id]);
            share.state_bytes().saturating_add(weights.sum())
        };
        let runs = match &self.options.tensor_split {
            Some(shares) => split::by_shares(layers, &Vec::from_iter(shares.iter().map(|&share| f64::from(share)))),
            None if devices.len() == 1 => vec![0..layers; 1],
            None => {
                let budgets = Vec::from_iter(devices.iter().map(|&it| self.rooms[it].budget));
                let elastic = Vec::from_iter(devices.iter().map(|&it| self.unified(it)));
                split::by_capacity(layers, &budgets, &elastic, bytes)
            }
        };
        runs.into_iter().map(sections).collect()
    }

    fn weights(&self, sections: Range<usize>) -> BTreeSet<Weight> {
        self.sections[sections].iter().flat_map(|section| &section.weights).copied().collect()
    }

    /// A share with its state counted, and no weights yet.
    fn share(&self, device: usize, sections: Range<usize>, context: usize) -> Share {
        let rows = self.sections[sections.clone()].iter().flat_map(|section| &section.cache_rows);
        let hidden = if sections.end == self.sections.len() { 4 * self.batch * self.network.width() } else { 0 };
        Share {
            device,
            room: self.rooms[device].clone(),
            sections,
            on_device: Vec::new(),
            on_host: Vec::new(),
            weight_bytes: 0,
            cache_bytes: rows.map(|row| 2 * (row * context).next_multiple_of(BUFFER_ALIGNMENT)).sum(),
            scratch_bytes: self.scratch[device].next_multiple_of(BUFFER_ALIGNMENT),
            hidden_bytes: hidden.next_multiple_of(BUFFER_ALIGNMENT),
        }
    }

    /// Decides which weights go into the device's memory: vectors always, and then from the head
    /// backwards. The embedding comes last, since a step reads only a row of it for each token.
    fn settle(&self, device: usize, sections: Range<usize>, context: usize, kept_layers: Option<usize>) -> Share {
        let mut share = self.share(device, sections.clone(), context);
        let head = self.sections.len() - 1;
        let by_section =
            sections.clone().rev().flat_map(|index| self.sections[index].weights.iter().map(move |&it| (index, it)));
        let mut weights = Vec::from_iter(by_section);
        weights.sort_by_key(|(_, weight)| weight.rows > 1);
        let mut seen = BTreeSet::new();
        for (section, weight) in weights.into_iter().filter(|(_, weight)| seen.insert(weight.id)) {
            let bytes = self.padded[device][&weight.id];
            let stays = match (kept_layers, self.options.gpu_layers) {
                (_, Some(all)) if section == 0 => all >= self.network.layers(),
                (_, Some(all)) if section == head => all > 0,
                (Some(kept), _) => section + kept >= sections.end.min(head),
                _ => !self.unified(device) && share.device_bytes().saturating_add(bytes) <= share.room.budget,
            };
            if stays || weight.rows == 1 {
                share.on_device.push(weight);
                share.weight_bytes += bytes;
            } else {
                share.on_host.push(weight);
            }
        }
        share.on_device.sort();
        share.on_host.sort();
        share
    }
}
