//! Counts what a part of a model takes on one device, and decides which weights stay in host memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use super::{DeviceBudget, DevicePlacement, OffloadSizes, Sizes, padded_bytes, slot_bytes, support};
use crate::{
    Error, LoadOptions, Result,
    backend::{BUFFER_ALIGNMENT, Capabilities},
    graph::{Experts, MAX_TOP_K, State, Weight, WeightUse},
    network::Network,
    units::MIB,
};

/// Experts stream this many bytes at a time: enough to hide the cost of submitting a copy.
const WAVE_BYTES: usize = 16 * MIB;

/// In the order in which they get device memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Vector,
    Matrix,
    Experts,
    /// A step reads only a row of it for each token.
    Table,
    /// It never leaves its file.
    FileTable,
}

/// Weights that go to one place together.
struct Item {
    kind: Kind,
    section: usize,
    block: usize,
    weights: Vec<Weight>,
    bytes: usize,
    /// With how many of them a token uses.
    experts: Option<(Experts, usize)>,
}

pub(super) struct MemoryEstimate<'a> {
    pub device: usize,
    pub budget: DeviceBudget,
    pub network: Arc<Network>,
    options: &'a LoadOptions,
    /// From the first to get device memory to the last: by kind, and then from the head backwards.
    items: Vec<Item>,
    /// With their sections.
    pub states: Vec<(usize, State)>,
    /// Whether every step is cut into pieces, as in a tensor split.
    sliced: bool,
    scratch_bytes: usize,
    cut_scratch_bytes: usize,
}

impl<'a> MemoryEstimate<'a> {
    pub fn new(
        device: usize,
        budget: &DeviceBudget,
        network: Arc<Network>,
        sliced: bool,
        options: &'a LoadOptions,
    ) -> Result<Self> {
        support::check(&*budget.backend, &network, options.cache_type)?;
        let limits = budget.backend.capabilities();
        let mut items = Vec::new();
        let mut states = BTreeMap::new();
        for section in (0..network.sections()).rev() {
            let piece = network.piece(section..section + 1);
            // A cache that several layers share counts in the first.
            states.extend(piece.states().map(|(number, state)| (number, (section, state))));
            for (node, description) in piece.nodes().iter().zip(piece.descriptions()) {
                let (kind, experts) = match description.weights {
                    WeightUse::Vectors => (Kind::Vector, None),
                    WeightUse::Table => (Kind::Table, None),
                    WeightUse::FileTable => (Kind::FileTable, None),
                    WeightUse::Matrix(_) => (Kind::Matrix, None),
                    WeightUse::Experts { experts, routes, .. } => (Kind::Experts, Some((experts, piece.picks(routes)))),
                };
                let block = node.block;
                let weights = node.op.weights();
                let loaded = weights.iter().filter(|_| kind != Kind::FileTable);
                let bytes = loaded.map(|&weight| bytes_on(limits, &network, weight)).sum::<Result<_>>()?;
                items.extend((!weights.is_empty()).then_some(Item { kind, section, block, weights, bytes, experts }));
            }
        }
        items.sort_by_key(|item| item.kind);
        let states = states.into_values().collect();
        let budget = budget.clone();
        Ok(Self { device, budget, network, options, items, states, sliced, scratch_bytes: 0, cut_scratch_bytes: 0 })
    }

    pub fn limits(&self) -> &Capabilities {
        self.budget.backend.capabilities()
    }

    /// Sizes the scratch. Returns whether the device can allocate that much at once.
    pub fn set_batch(&mut self, Sizes { batch, logit_rows, sequences, .. }: Sizes) -> bool {
        let network = &self.network;
        let head = network.head();
        // A device's layers may start with the embedding, with the last layer, or with one between.
        let firsts = [0, head - 1, (head - 1).min(2)];
        let bodies = firsts.map(|first| network.piece(first..head));
        let halves = Vec::from_iter(firsts.into_iter().filter_map(|first| network.stem_and_tail(first)));
        let logits = network.piece(head..head + 1);
        let top_k = logits.then_top_k(MAX_TOP_K.min(network.vocabulary()));
        let programs = bodies.iter().map(|body| (body, batch));
        let programs = programs.chain([(&logits, logit_rows), (&top_k, sequences.min(logit_rows))]);
        let programs = programs.chain(halves.iter().flat_map(|it| [(&it.stem, batch), (&it.tail, 1)]));
        let whole = programs.map(|(graph, tokens)| self.budget.backend.scratch_bytes(graph, tokens)).max().unwrap_or(0);
        // A cut graph has more inputs and outputs alive, and its values may pack less tightly.
        let widest = bodies[0].nodes().iter().map(|node| node.width).max().unwrap_or(0);
        let extra = batch * (4 * (widest + 4 * network.width()) + 5 * BUFFER_ALIGNMENT);
        let extra = if whole == 0 { 0 } else { extra.next_multiple_of(BUFFER_ALIGNMENT) };
        self.scratch_bytes = whole.next_multiple_of(BUFFER_ALIGNMENT) + if self.sliced { extra } else { 0 };
        self.cut_scratch_bytes = if self.sliced { 0 } else { extra };
        whole + extra <= self.limits().max_buffer
    }

    /// What these sections take with every weight on the device that the options allow there.
    pub fn demand(&self, sections: Range<usize>, sizes: Sizes) -> usize {
        let weights = self.items_in(&sections).filter(|item| !self.is_sent_to_host(item)).map(|item| item.bytes);
        self.bare(sections.clone(), sizes, OffloadSizes::default()).device_bytes().saturating_add(weights.sum())
    }

    /// The best placement for these sections, which may overflow the device. It keeps the weights of the
    /// last `kept_layers`, if that is given.
    pub fn settle(&self, sections: Range<usize>, sizes: Sizes, kept_layers: Option<usize>) -> DevicePlacement {
        let fill = |offload| self.fill(self.bare(sections.clone(), sizes, offload), kept_layers);
        let mut placed = fill(OffloadSizes::default());
        // Making room to stream some weights can push out others, which need more room.
        while !placed.on_host.is_empty() {
            let needed = self.offload_for(&placed, sizes).max(placed.offload);
            if needed == placed.offload {
                break;
            }
            placed = fill(needed);
        }
        self.size_expert_cache(&mut placed);
        placed
    }

    pub fn hosts_experts(&self, placed: &DevicePlacement) -> bool {
        !placed.is_unified() && self.hosted(placed).any(|item| item.kind == Kind::Experts)
    }

    /// Whether it has weights on the host that the options did not put there.
    pub fn spills(&self, placed: &DevicePlacement) -> bool {
        let chosen = self.options.gpu_layers.is_some() || placed.lives_on_host();
        !chosen && self.hosted(placed).any(|item| !self.is_sent_to_host(item))
    }

    fn is_sent_to_host(&self, item: &Item) -> bool {
        item.kind == Kind::FileTable || item.kind == Kind::Experts && item.section <= self.options.host_expert_layers
    }

    /// A weight that two items have, as a tied embedding does, is in the first alone.
    fn items_in(&self, sections: &Range<usize>) -> impl Iterator<Item = &Item> {
        let mut seen = BTreeSet::new();
        self.items.iter().filter(move |item| sections.contains(&item.section) && seen.insert(item.weights[0].id))
    }

    fn hosted<'s>(&'s self, placed: &'s DevicePlacement) -> impl Iterator<Item = &'s Item> {
        self.items_in(&placed.sections).filter(|item| placed.hosts(item.weights[0]))
    }

    /// A placement with its state counted, and no weights yet.
    fn bare(&self, sections: Range<usize>, sizes: Sizes, offload: OffloadSizes) -> DevicePlacement {
        let layout = sizes.planned();
        let is_staged = layout.is_paged && !self.budget.backend.supports_batches();
        let bytes = |state: State| layout.bytes(state) + if is_staged { layout.staging().bytes(state) } else { 0 };
        let states = self.states.iter().filter(|(section, _)| sections.contains(section));
        let has_head = sections.end == self.network.sections();
        DevicePlacement {
            device: self.device,
            budget: self.budget.clone(),
            network: self.network.clone(),
            on_device: Vec::new(),
            on_host: Vec::new(),
            in_file: Vec::new(),
            weight_bytes: 0,
            cache_bytes: states.map(|&(_, state)| bytes(state)).sum(),
            page_list_bytes: layout.workspace_bytes(),
            scratch_bytes: self.scratch_bytes,
            hidden_bytes: if has_head { sizes.batch_bytes(self.network.width()) } else { 0 },
            sections,
            offload,
            sessions: self.options.sessions,
        }
    }

    fn fill(&self, mut placed: DevicePlacement, kept_layers: Option<usize>) -> DevicePlacement {
        let sections = placed.sections.clone();
        let head = self.network.sections() - 1;
        for item in self.items_in(&sections) {
            let stays = match (kept_layers, self.options.gpu_layers) {
                _ if item.kind == Kind::Vector => true,
                _ if self.is_sent_to_host(item) => false,
                (_, Some(all)) if item.section == 0 => all >= self.network.layers(),
                (_, Some(all)) if item.section == head => all > 0,
                (Some(kept), _) => item.section + kept >= sections.end.min(head),
                _ => !placed.lives_on_host() && placed.device_bytes().saturating_add(item.bytes) <= self.budget.bytes,
            };
            if item.kind == Kind::FileTable {
                placed.in_file.extend(&item.weights);
            }
            placed.weight_bytes += if stays { item.bytes } else { 0 };
            if stays { &mut placed.on_device } else { &mut placed.on_host }.extend(&item.weights);
        }
        placed.on_device.sort();
        placed.on_host.sort();
        placed
    }

    /// Room to stream what `placed` leaves on the host: experts in waves, and matrices a block at
    /// a time, unless that would take a quarter of the device.
    fn offload_for(&self, placed: &DevicePlacement, sizes: Sizes) -> OffloadSizes {
        let budget = self.budget.bytes;
        let layers = 1..self.network.sections() - 1;
        let wave = |experts: Experts| {
            let fitting = WAVE_BYTES.min(budget / 16) / experts.bytes_each();
            slot_bytes(&experts, fitting.clamp(1, experts.count.div_ceil(2)))
        };
        let mixtures = || self.hosted(placed).filter_map(|item| Some(item.experts?.0));
        let waves = mixtures().map(wave).max();
        let in_layers = |item: &&Item| item.kind == Kind::Matrix && layers.contains(&item.section);
        let matrices = Vec::from_iter(self.items_in(&placed.sections).filter(in_layers));
        let blocks = matrices.chunk_by(|a, b| a.block == b.block);
        let block = blocks.map(|block| block.iter().map(|item| item.bytes).sum::<usize>()).max();
        let block = block.filter(|&bytes| {
            matrices.iter().any(|item| placed.hosts(item.weights[0]))
                && bytes <= (budget / 8).min(self.limits().max_buffer)
        });
        let stream_bytes = waves.max(block).filter(|_| !placed.lives_on_host()).unwrap_or(0);
        OffloadSizes {
            stream_bytes,
            segment_buffer_bytes: if stream_bytes > 0 { sizes.batch_bytes(self.network.width()) } else { 0 },
            extra_scratch: self.cut_scratch_bytes,
            cached_experts: 0,
            expert_cache_bytes: self
                .options
                .expert_cache
                .filter(|_| stream_bytes > 0 && !placed.is_unified())
                .unwrap_or(0)
                .min(mixtures().map(|it| slot_bytes(&it, it.count)).sum()),
        }
    }

    /// Each layer caches as many experts as the size that was asked for allows, or else what is left.
    fn size_expert_cache(&self, placed: &mut DevicePlacement) {
        placed.offload.expert_cache_bytes = 0;
        if !self.hosts_experts(placed) || placed.offload.stream_bytes == 0 {
            return;
        }
        let (layers, picks): (Vec<_>, Vec<_>) = self.hosted(placed).filter_map(|item| item.experts).unzip();
        let allowed = self
            .options
            .expert_cache
            .unwrap_or(self.budget.bytes.saturating_sub(placed.device_bytes()) / placed.sessions);
        let bytes = |count: usize| layers.iter().map(|it| slot_bytes(it, count.min(it.count))).sum::<usize>();
        let stacks = |count: usize| layers.iter().flat_map(move |it| it.resized(0, count.min(it.count)).stacks());
        let fits = |&count: &usize| {
            // A layer's cache is one allocation, and each of its three matrices is one binding.
            bytes(count) <= allowed
                && layers.iter().all(|it| slot_bytes(it, count.min(it.count)) <= self.limits().max_buffer)
                && stacks(count).all(|it| it.bytes() <= self.limits().max_shard())
        };
        let count = (1..=layers.iter().map(|it| it.count).max().unwrap_or(0)).take_while(fits).count();
        // A cache that holds less than one token's experts costs more copies than it saves.
        if self.options.expert_cache.is_some() || count >= picks[0].min(layers[0].count) {
            (placed.offload.cached_experts, placed.offload.expert_cache_bytes) = (count, bytes(count));
        }
    }
}

fn bytes_on(device: &Capabilities, network: &Network, weight: Weight) -> Result<usize> {
    let grain = network.grain(weight);
    let logits = if grain == 1 { 4 * weight.rows } else { 0 };
    if (grain * weight.row_bytes()).max(logits) > device.max_shard() {
        let device = &device.name;
        let tensor = &network.origin(weight).name;
        return Err(Error::does_not_fit(format!("{device} cannot bind tensor {tensor:?}; choose another device")));
    }
    Ok(padded_bytes(weight, grain, device.max_shard()))
}
