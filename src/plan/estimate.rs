//! Counts what a part of a model takes on one device, and decides which weights stay in host memory.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use super::{
    DeviceBudget, DevicePlacement, MOST_CHECKED_ROWS, MOST_DECODED_TOKENS, OffloadSizes, Sizes, companion::Companion,
    padded_bytes, slot_bytes, support, table_bytes,
};
use crate::{
    Error, LoadOptions, Result,
    backend::{BUFFER_ALIGNMENT, Capabilities},
    graph::{Experts, MAX_TOP_K, State, Weight, WeightUse},
    network::Network,
};

/// Each of the two streams takes at most this share of a device.
const STREAM_SHARE: usize = 8;

/// In the order in which they get device memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Vector,
    Matrix,
    Experts,
    /// A step reads only a row of it for each token.
    Table,
    /// It never leaves its file.
    FileTable,
}

/// Weights that go to one place together.
pub(super) struct Item {
    pub kind: Kind,
    pub section: usize,
    pub block: usize,
    pub weights: Vec<Weight>,
    pub bytes: usize,
    /// With how many of them a token uses.
    pub experts: Option<(Experts, usize)>,
}

impl Item {
    /// On the device if it `stays`, and else on the host.
    pub fn put(&self, placed: &mut DevicePlacement, stays: bool) {
        if self.kind == Kind::FileTable {
            placed.in_file.extend(&self.weights);
        }
        placed.weight_bytes += if stays { self.bytes } else { 0 };
        if stays { &mut placed.on_device } else { &mut placed.on_host }.extend(&self.weights);
    }
}

/// What a device gives up when a model does not fit.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Concessions {
    /// All experts stay in RAM, and the memory that some layers of them would take is a cache for all.
    pub all_experts: bool,
    /// As many layers as must keep their keys and values in RAM.
    pub kv_cache: bool,
}

pub(super) struct MemoryEstimate<'a> {
    pub device: usize,
    pub budget: DeviceBudget,
    pub network: Arc<Network>,
    options: &'a LoadOptions,
    /// From the first to get device memory to the last: by kind, and then from the head backwards.
    items: Vec<Item>,
    /// By number, with their sections.
    pub states: BTreeMap<usize, (usize, State)>,
    pub concessions: Concessions,
    /// What joins the output head here, if that is on this device.
    pub companion: Option<Box<Companion<'a>>>,
    /// Whether every step is cut into pieces, as in a tensor split.
    sliced: bool,
    /// The most columns of any value before the head.
    widest: usize,
    /// By a few typical runs of layers, which is near enough to share the layers out.
    scratch_bytes: usize,
    cut_scratch_bytes: usize,
    /// For each run of sections that has been settled, by its two ends and the batch.
    exact_scratch: RefCell<BTreeMap<[usize; 3], usize>>,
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
        let widest = network.piece(0..network.head()).nodes().iter().map(|node| node.width).max().unwrap_or(0);
        Ok(Self {
            device,
            budget: budget.clone(),
            network,
            options,
            items,
            states,
            concessions: Concessions::default(),
            companion: None,
            sliced,
            widest,
            scratch_bytes: 0,
            cut_scratch_bytes: 0,
            exact_scratch: RefCell::default(),
        })
    }

    pub fn limits(&self) -> &Capabilities {
        self.budget.backend.capabilities()
    }

    /// Sizes the scratch. Returns whether the device can allocate that much at once.
    pub fn set_batch(&mut self, sizes: Sizes) -> bool {
        let Sizes { batch, logit_rows, sequences, has_drafts, .. } = sizes;
        let drawn_rows = sequences.max(if has_drafts { MOST_CHECKED_ROWS } else { 1 });
        let network = &self.network;
        let head = network.head();
        // A device's layers may start with the embedding, with the last layer, or with one between.
        let bodies = [0, head - 1, (head - 1).min(2)].map(|first| self.scratch_of(first..head, batch));
        let logits = network.piece(head..head + 1);
        let top_k = logits.then_top_k(MAX_TOP_K.min(network.vocabulary()));
        let heads = [(&logits, logit_rows), (&top_k, drawn_rows.min(logit_rows))]
            .map(|(graph, tokens)| self.budget.backend.scratch_bytes(graph, tokens));
        let whole = bodies.into_iter().chain(heads).max().unwrap_or(0);
        // A cut graph has more inputs and outputs alive, and its values may pack less tightly.
        let extra = batch * (4 * (self.widest + 4 * network.width()) + 5 * BUFFER_ALIGNMENT);
        // The routes of every mixture with a cache are kept to the end of a step.
        let routes =
            self.items.iter().filter_map(|item| Some((8 * item.experts?.1).next_multiple_of(BUFFER_ALIGNMENT)));
        let extra = extra + batch.min(MOST_DECODED_TOKENS) * routes.sum::<usize>();
        let extra = if whole == 0 { 0 } else { extra.next_multiple_of(BUFFER_ALIGNMENT) };
        self.scratch_bytes = whole.next_multiple_of(BUFFER_ALIGNMENT) + if self.sliced { extra } else { 0 };
        self.cut_scratch_bytes = if self.sliced { 0 } else { extra };
        let companion_fits = self.companion.as_mut().is_none_or(|companion| companion.estimate.set_batch(sizes));
        companion_fits && whole + extra <= self.limits().max_buffer
    }

    /// For the programs that run these sections, but for the head.
    fn scratch_of(&self, sections: Range<usize>, batch: usize) -> usize {
        let head = self.network.head();
        let body = sections.start..sections.end.min(head);
        if body.is_empty() {
            return 0;
        }
        let backend = &self.budget.backend;
        // It takes milliseconds, and a search asks for the same runs again and again.
        *self.exact_scratch.borrow_mut().entry([body.start, body.end, batch]).or_insert_with(|| {
            let halves = self.network.stem_and_tail(body.start).filter(|_| body.end == head);
            let halves =
                halves.map_or(0, |it| backend.scratch_bytes(&it.stem, batch).max(backend.scratch_bytes(&it.tail, 1)));
            backend.scratch_bytes(&self.network.piece(body), batch).max(halves).next_multiple_of(BUFFER_ALIGNMENT)
        })
    }

    /// What these sections would take with all that the device could use, up to weights of the `last` kind.
    pub fn demand(&self, sections: Range<usize>, sizes: Sizes, last: Kind) -> usize {
        // Experts in RAM want a cache as large as they are.
        let is_wanted = |item: &&Item| {
            item.kind <= last
                && (!self.is_sent_to_host(item) || item.kind == Kind::Experts && self.options.expert_cache.is_none())
        };
        let weights = self.items_in(&sections).filter(is_wanted).map(|item| item.bytes);
        let bare = self.bare(sections.clone(), sizes, OffloadSizes::default(), self.fewest_host_states());
        bare.device_bytes().saturating_add(weights.sum())
    }

    /// The best placement for these sections, which may overflow the device. It keeps the weights of the
    /// last `kept_layers`, if that is given.
    pub fn settle(&self, sections: Range<usize>, sizes: Sizes, kept_layers: Option<usize>) -> DevicePlacement {
        let mut host_states = self.fewest_host_states();
        loop {
            let placed = self.settle_weights(&sections, sizes, kept_layers, host_states);
            let can_move_more = self.concessions.kv_cache && placed.host_states.len() == host_states;
            if placed.device_bytes() <= self.budget.bytes || !can_move_more {
                return placed;
            }
            host_states += 1;
        }
    }

    fn fewest_host_states(&self) -> usize {
        if self.options.host_kv_cache { usize::MAX } else { 0 }
    }

    fn settle_weights(
        &self,
        sections: &Range<usize>,
        sizes: Sizes,
        kept_layers: Option<usize>,
        host_states: usize,
    ) -> DevicePlacement {
        // The values of this very run may pack a little less tightly than those of the typical ones.
        let scratch_bytes = self.scratch_bytes.max(self.scratch_of(sections.clone(), sizes.batch));
        let fill = |offload| {
            let bare = self.bare(sections.clone(), sizes, offload, host_states);
            self.fill(DevicePlacement { scratch_bytes, ..bare }, kept_layers)
        };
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

    /// The bytes of weights up to the `last` kind that it has on the host, though the options did not put them there.
    pub fn spilled(&self, placed: &DevicePlacement, last: Kind) -> usize {
        if self.options.gpu_layers.is_some() || placed.lives_on_host() {
            return 0;
        }
        self.hosted(placed).filter(|item| item.kind <= last && !self.is_sent_to_host(item)).map(|item| item.bytes).sum()
    }

    fn is_sent_to_host(&self, item: &Item) -> bool {
        let is_conceded = self.concessions.all_experts && !self.limits().unified_memory;
        let sends_experts = is_conceded || item.section <= self.options.host_expert_layers;
        item.kind == Kind::FileTable || item.kind == Kind::Experts && sends_experts
    }

    /// What a step through these sections reads.
    pub fn used_in(&self, sections: &Range<usize>) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(move |item| sections.contains(&item.section))
    }

    /// A weight that two items have, as a tied embedding does, is in the first alone.
    pub fn items_in(&self, sections: &Range<usize>) -> impl Iterator<Item = &Item> {
        let mut seen = BTreeSet::new();
        self.items.iter().filter(move |item| sections.contains(&item.section) && seen.insert(item.weights[0].id))
    }

    fn hosted<'s>(&'s self, placed: &'s DevicePlacement) -> impl Iterator<Item = &'s Item> {
        self.items_in(&placed.sections).filter(|item| placed.hosts(item.weights[0]))
    }

    /// For all sections, with no weights yet. Its graph may be cut, if some of them turn out to be on the host.
    pub fn empty(&self, sizes: Sizes) -> DevicePlacement {
        let offload = OffloadSizes { extra_scratch: self.cut_scratch_bytes, ..OffloadSizes::default() };
        self.bare(0..self.network.sections(), sizes, offload, 0)
    }

    /// A placement with its state counted, and no weights yet. The first `host_states` that grow with the context
    /// are in host memory.
    fn bare(&self, sections: Range<usize>, sizes: Sizes, offload: OffloadSizes, host_states: usize) -> DevicePlacement {
        let layout = sizes.planned();
        let is_staged = layout.is_paged && !self.budget.backend.supports_batches();
        let states = Vec::from_iter(self.states.iter().filter(|(_, (section, _))| sections.contains(section)));
        let movable =
            states.iter().filter(|(_, (_, state))| layout.shape(*state).is_by_page && !self.limits().unified_memory);
        let (host_states, on_host): (Vec<usize>, Vec<State>) =
            movable.take(host_states).map(|&(&number, it)| (number, it.1)).unzip();
        let host_cache_bytes = on_host.into_iter().map(|state| layout.bytes(state)).sum();
        let bytes = |state: State| layout.bytes(state) + if is_staged { layout.staging().bytes(state) } else { 0 };
        let has_head = sections.end == self.network.sections();
        DevicePlacement {
            device: self.device,
            budget: self.budget.clone(),
            network: self.network.clone(),
            on_device: Vec::new(),
            on_host: Vec::new(),
            in_file: Vec::new(),
            weight_bytes: 0,
            cache_bytes: states.iter().map(|(_, (_, state))| bytes(*state)).sum::<usize>() - host_cache_bytes,
            host_states,
            host_cache_bytes,
            page_list_bytes: layout.workspace_bytes(),
            scratch_bytes: self.scratch_bytes,
            hidden_bytes: if has_head { sizes.batch_bytes(self.network.width()) } else { 0 },
            spare_hidden_bytes: if self.sliced { sizes.batch_bytes(self.network.width()) } else { 0 },
            draft: self.companion.as_ref().filter(|_| has_head).map(|it| Box::new(it.place(self, &sections, sizes))),
            borrowed: Vec::new(),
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
            item.put(&mut placed, stays);
        }
        placed.on_device.sort();
        placed.on_host.sort();
        placed
    }

    /// Room to stream what `placed` leaves on the host, a block at a time. Where that would take too much of the
    /// device, experts go in waves, and matrices are read in place.
    fn offload_for(&self, placed: &DevicePlacement, sizes: Sizes) -> OffloadSizes {
        let most = (self.budget.bytes / STREAM_SHARE).min(self.limits().max_buffer);
        let layers = 1..self.network.sections() - 1;
        let mixtures = || self.hosted(placed).filter_map(|item| Some(item.experts?.0));
        let layer_or_wave = |experts: Experts| match slot_bytes(&experts, experts.count) {
            whole if whole <= most => whole,
            _ => slot_bytes(&experts, (most / experts.bytes_each()).clamp(1, experts.count.div_ceil(2))),
        };
        let in_layers = |item: &&Item| item.kind == Kind::Matrix && layers.contains(&item.section);
        let matrices = Vec::from_iter(self.items_in(&placed.sections).filter(in_layers));
        let blocks = matrices.chunk_by(|a, b| a.block == b.block);
        let block = blocks.map(|block| block.iter().map(|item| item.bytes).sum::<usize>()).max();
        let block = block.filter(|&bytes| matrices.iter().any(|item| placed.hosts(item.weights[0])) && bytes <= most);
        let stream_bytes =
            mixtures().map(layer_or_wave).max().max(block).filter(|_| !placed.lives_on_host()).unwrap_or(0);
        let can_cache = stream_bytes > 0 && !placed.is_unified();
        let all_experts = mixtures().map(|it| slot_bytes(&it, it.count)).sum();
        OffloadSizes {
            stream_bytes,
            segment_buffer_bytes: if stream_bytes > 0 { sizes.batch_bytes(self.network.width()) } else { 0 },
            extra_scratch: self.cut_scratch_bytes,
            expert_cache_bytes: self.options.expert_cache.filter(|_| can_cache).unwrap_or(0).min(all_experts),
            table_bytes: if can_cache { mixtures().map(|it| table_bytes(&it)).sum() } else { 0 },
            ..OffloadSizes::default()
        }
    }

    /// Each layer caches as many experts as the size that was asked for allows, or else what is left.
    fn size_expert_cache(&self, placed: &mut DevicePlacement) {
        placed.offload.expert_cache_bytes = 0;
        if !self.hosts_experts(placed) || placed.offload.stream_bytes == 0 {
            return;
        }
        let (layers, picks): (Vec<_>, Vec<_>) = self.hosted(placed).filter_map(|item| item.experts).unzip();
        let left = self.budget.bytes.saturating_sub(placed.device_bytes().saturating_add(self.budget.headroom));
        let allowed = self.options.expert_cache.unwrap_or(left / placed.sessions);
        let bytes = |count: usize| layers.iter().map(|it| slot_bytes(it, count.min(it.count))).sum::<usize>();
        // A layer's cache is one allocation, and each of its three matrices is one binding.
        let is_bindable = |experts: Experts| {
            slot_bytes(&experts, experts.count) <= self.limits().max_buffer
                && experts.stacks().iter().all(|stack| stack.bytes() <= self.limits().max_shard())
        };
        let counts = Vec::from_iter(1..=layers.iter().map(|it| it.count).max().unwrap_or(0));
        let most =
            counts.partition_point(|&count| layers.iter().all(|it| is_bindable(it.resized(0, count.min(it.count)))));
        let count = counts[..most].partition_point(|&count| bytes(count) <= allowed);
        placed.offload.is_cache_whole = count == most;
        // A cache that holds less than one token's experts costs more copies than it saves.
        if count > 0 && (self.options.expert_cache.is_some() || count >= picks[0].min(layers[0].count)) {
            placed.offload.cached_experts = count;
            placed.offload.expert_cache_bytes = bytes(count);
        } else {
            placed.offload.table_bytes = 0;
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
