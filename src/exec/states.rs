//! The caches and recurrent states on one device.

use std::collections::BTreeMap;

use crate::{
    Result,
    backend::{Backend, Bindings, Buffer, Cache, CachePool, Pools, Transfer},
    cache::Unit,
    graph::{Graph, State},
    plan::{Packing, StateLayout, StateShape},
};

pub(super) struct States {
    pub layout: StateLayout,
    /// By number.
    memories: BTreeMap<usize, StateMemory>,
}

struct StateMemory {
    shape: StateShape,
    units_a_shard: usize,
    /// Each shard's buffers: keys and values, or a recurrent state and any checkpoints.
    shards: Vec<Vec<Buffer>>,
}

impl States {
    /// No shard of a cache is larger than `binding`, unless one page or ring is. Those numbered in `on_host` are in
    /// host memory.
    pub fn new(
        backend: &dyn Backend,
        graph: &Graph,
        layout: StateLayout,
        binding: usize,
        on_host: &[usize],
    ) -> Result<Self> {
        let units_a_shard = |state: State| match (state, layout.shape(state)) {
            (State::Recurrent { .. }, shape) => shape.units,
            (State::Paged { .. } | State::Keys { .. } | State::Ring { .. }, shape) => {
                (binding / shape.unit_bytes()).clamp(1, shape.units)
            }
        };
        let shard_bytes = |state: State| {
            let shape = layout.shape(state);
            let most = units_a_shard(state);
            (0..shape.units).step_by(most).map(move |first| most.min(shape.units - first) * shape.unit_bytes())
        };
        let pack = |is_on_host: bool| {
            let states = graph.states().filter(|(number, _)| on_host.contains(number) == is_on_host);
            let sizes = states.flat_map(|(_, state)| {
                shard_bytes(state).flat_map(move |bytes| std::iter::repeat_n(bytes, layout.shape(state).all_buffers()))
            });
            Packing::new(sizes, backend.capabilities().max_buffer)
        };
        let mut in_vram = pack(false).allocate(|bytes| backend.allocate(bytes))?.into_iter();
        let mut in_ram = pack(true).allocate(|bytes| backend.allocate_host(bytes))?.into_iter();
        let memories = graph.states().map(|(number, state)| {
            let shape = layout.shape(state);
            let buffers = if on_host.contains(&number) { &mut in_ram } else { &mut in_vram };
            let shards = shard_bytes(state).map(|_| buffers.by_ref().take(shape.all_buffers()).collect()).collect();
            (number, StateMemory { shape, units_a_shard: units_a_shard(state), shards })
        });
        Ok(Self { layout, memories: memories.collect() })
    }

    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        self.memories.keys().copied()
    }

    /// What one page takes in all states.
    pub fn page_bytes(&self) -> usize {
        self.unit_bytes(|shape| shape.is_by_page)
    }

    /// And one slot.
    pub fn slot_bytes(&self) -> usize {
        self.unit_bytes(|shape| !shape.is_by_page)
    }

    fn unit_bytes(&self, counts: impl Fn(&StateShape) -> bool) -> usize {
        let shapes = self.memories.values().map(|memory| memory.shape).filter(counts);
        shapes.map(|shape| shape.buffers * shape.unit_bytes()).sum()
    }

    /// Where a page or a slot is in each of the numbered states that has it.
    pub fn ranges(&self, numbers: impl IntoIterator<Item = usize>, unit: Unit) -> Result<Vec<Buffer>> {
        let (is_page, index) = match unit {
            Unit::Page(page) => (true, page as usize),
            Unit::Slot(slot) => (false, slot),
        };
        let memories = numbers.into_iter().map(|number| &self.memories[&number]);
        let ranges = memories.filter(|memory| memory.shape.is_by_page == is_page).flat_map(|memory| {
            let bytes = memory.shape.unit_bytes();
            let shard = &memory.shards[index / memory.units_a_shard];
            shard[..memory.shape.buffers]
                .iter()
                .map(move |buffer| buffer.slice(index % memory.units_a_shard * bytes, bytes))
        });
        ranges.collect()
    }

    /// Each recurrent state of a slot, with the room for its checkpoint.
    pub fn checkpoints(&self, slot: usize) -> Result<Vec<(Buffer, Buffer)>> {
        let pairs = self.memories.values().filter(|memory| memory.shape.has_checkpoints).map(|memory| {
            let bytes = memory.shape.unit_bytes();
            let of_slot = |buffer: usize| memory.shards[0][buffer].slice(slot * bytes, bytes);
            Ok((of_slot(0)?, of_slot(1)?))
        });
        pairs.collect()
    }

    /// `bindings` with the states of `graph`, which must be of one sequence and in one shard each.
    pub fn bind_one_sequence(&self, graph: &Graph, bindings: &Bindings) -> Bindings {
        let caches = graph.caches().map(|(number, _)| (number, cache(&self.memories[&number].shards[0])));
        Bindings { caches: caches.collect(), ..self.bind_recurrent(graph, bindings) }
    }

    pub fn bind_recurrent(&self, graph: &Graph, bindings: &Bindings) -> Bindings {
        let states = graph.recurrent_states().map(|(number, _)| (number, self.memories[&number].shards[0][0].clone()));
        Bindings { states: states.collect(), ..bindings.clone() }
    }

    pub fn pools(&self, graph: &Graph, span_rows: &[usize], workspace: &Buffer) -> Pools {
        let pool = |StateMemory { shape, units_a_shard, shards }: &StateMemory| CachePool {
            shards: shards.iter().map(|buffers| cache(buffers)).collect(),
            shard_rows: units_a_shard * shape.unit_rows,
            ring_rows: (!shape.is_by_page).then_some(shape.unit_rows),
        };
        Pools {
            span_rows: span_rows.to_vec(),
            page_rows: self.layout.page_rows(),
            pages: self.layout.pages(),
            slots: self.layout.slots,
            caches: graph.caches().map(|(number, _)| (number, pool(&self.memories[&number]))).collect(),
            workspace: workspace.clone(),
        }
    }
}

/// A cache of keys alone names their buffer twice.
fn cache(buffers: &[Buffer]) -> Cache {
    Cache::new(buffers[0].clone(), buffers[buffers.len() - 1].clone())
}

/// From the first of each pair to the second.
pub(super) fn copy_and_wait(backend: &dyn Backend, pairs: impl IntoIterator<Item = (Buffer, Buffer)>) -> Result<()> {
    let transfers = pairs.into_iter().map(|(from, to)| Transfer::new(from, &to)).collect::<Result<Vec<_>>>()?;
    if transfers.is_empty() { Ok(()) } else { backend.copy(&transfers)?.wait() }
}
