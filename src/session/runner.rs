//! Runs steps across the devices. It holds one session's KV cache, scratch and programs.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::stage::{Shape, Stage};
use crate::{
    HostRegion, Result,
    arch::Network,
    backend::{Bindings, Buffer, Cache, SharedHost, Step},
    graph::{Graph, MAX_TOP_K},
    host::ReadGuard,
    load::Weights,
    plan::{Packing, Placement, Share, Sizes},
};

/// What all sessions of a model share.
pub(crate) struct Engine {
    pub network: Arc<Network>,
    pub placement: Placement,
    /// For each share.
    pub weights: Vec<Weights>,
    /// For each share, whether its device imports host memory.
    pub imports: Vec<bool>,
}

pub(crate) struct Runner {
    pub(super) sizes: Sizes,
    pub(super) vocabulary: usize,
    row_bytes: usize,
    /// The embedding and the layers: a stage for each device.
    bodies: Vec<Stage>,
    /// Between each device and the next.
    hand_overs: Vec<SharedHost>,
    /// A stage of its own, so that it runs only for the rows that are asked for.
    head: Stage,
    results: HostRegion,
}

/// One device's memory for a session.
struct State {
    scratch: Buffer,
    hidden: Buffer,
    caches: BTreeMap<usize, Cache>,
}

impl State {
    fn allocate(share: &Share, body: &Graph, sizes: Sizes) -> Result<Self> {
        let backend = share.backend();
        let cache_bytes =
            body.caches().map(|(_, heads)| sizes.context * sizes.cache_type.row_bytes(heads.cache_width()));
        let items =
            [share.scratch_bytes, share.hidden_bytes].into_iter().chain(cache_bytes.flat_map(|bytes| [bytes; 2]));
        let buffers =
            Packing::new(items, backend.capabilities().max_buffer).allocate(|bytes| backend.allocate(bytes))?;
        let cache = |((number, _), pair): (_, &[Buffer])| (number, Cache::new(pair[0].clone(), pair[1].clone()));
        let caches = body.caches().zip(buffers[2..].chunks(2)).map(cache).collect();
        Ok(Self { scratch: buffers[0].clone(), hidden: buffers[1].clone(), caches })
    }
}

impl Runner {
    pub fn new(engine: &Engine) -> Result<Self> {
        let _span = tracing::info_span!("start session").entered();
        let Engine { network, placement: Placement { sizes, shares }, weights, imports } = engine;
        let (row_bytes, head_section) = (4 * network.width(), network.sections() - 1);
        let hand_overs = shares.windows(2).enumerate().map(|(index, pair)| {
            SharedHost::new(&[pair[0].backend(), pair[1].backend()], sizes.batch * row_bytes, |side| {
                imports[index + side]
            })
        });
        let hand_overs = hand_overs.collect::<Result<Vec<_>>>()?;

        let mut bodies = Vec::new();
        let mut all_bindings = Vec::new();
        for (index, share) in shares.iter().enumerate() {
            let graph = network.piece(share.sections.start..share.sections.end.min(head_section));
            let State { scratch, hidden, caches } = State::allocate(share, &graph, *sizes)?;
            let output = hand_overs.get(index).map_or(hidden, |next| next.views[0].clone());
            let input = index.checked_sub(1).map(|previous| hand_overs[previous].views[1].clone());
            let (weights, cache_type) = (weights[index].clone(), sizes.cache_type);
            all_bindings.push(Bindings {
                weights,
                caches,
                cache_type,
                inputs: Vec::from_iter(input),
                ..Bindings::new(1, scratch, output)
            });
            bodies.push(Stage::new(share.room.backend.clone(), graph, all_bindings[index].clone()));
        }

        let last = shares.len() - 1;
        let (backend, body) = (&shares[last].room.backend, all_bindings.swap_remove(last));
        let output = backend.allocate_host(4 * (sizes.logit_rows * network.vocabulary()).max(2 * MAX_TOP_K))?;
        let results = output.host()?.clone();
        let bindings = Bindings { inputs: body.outputs.clone(), outputs: vec![output], ..body };
        let head = Stage::new(backend.clone(), network.piece(head_section..head_section + 1), bindings);
        Ok(Self { sizes: *sizes, vocabulary: network.vocabulary(), row_bytes, bodies, hand_overs, head, results })
    }

    /// Compiles what a prompt of this length needs, and what decoding does.
    pub fn warmed_up(mut self, prompt: usize) -> Result<Self> {
        let _span = tracing::info_span!("warm up").entered();
        let decode = self.body_shape(1, 0);
        for shape in [self.body_shape(prompt.clamp(1, self.sizes.batch), 0), decode] {
            self.bodies.iter_mut().try_for_each(|body| body.program(shape).map(drop))?;
        }
        self.head.program(Shape { top_k: Some(1), ..decode })?;
        Ok(self)
    }

    /// Takes one batch through all layers. The last device may still be at work on return.
    pub fn step(&mut self, position: usize, tokens: &[u32]) -> Result<()> {
        let _span = tracing::debug_span!("step", position, tokens = tokens.len()).entered();
        let shape = self.body_shape(tokens.len(), position);
        for index in 0..self.bodies.len() {
            // The next device may still be reading the last step's hand-over.
            self.bodies.get_mut(index + 1).map_or(Ok(()), Stage::wait)?;
            let program = self.bodies[index].program(shape)?;
            program.submit(Step::new(position, tokens))?;
            if let Some(hand_over) = self.hand_overs.get(index) {
                program.wait()?;
                hand_over.relay(0, 1, 0, tokens.len() * self.row_bytes)?;
            }
        }
        Ok(())
    }

    /// The logits of some rows of the last batch, or the `top_k` of them, as bytes of `f32`.
    pub fn head(&mut self, rows: Range<usize>, top_k: Option<usize>) -> Result<ReadGuard> {
        let _span = tracing::debug_span!("head", rows = rows.len()).entered();
        let shape = Shape { tokens: rows.len(), context: self.sizes.context, first_row: rows.start, top_k };
        self.head.program(shape)?.submit(Step::new(0, &[]))?;
        self.wait()?;
        self.results.slice(0, 4 * rows.len() * top_k.map_or(self.vocabulary, |count| 2 * count))?.read()
    }

    pub fn wait(&mut self) -> Result<()> {
        self.bodies.iter_mut().chain([&mut self.head]).try_for_each(Stage::wait)
    }

    /// Decoding has one program for all positions. A prompt's is compiled for about its own depth,
    /// from which the backend judges how long it will run.
    fn body_shape(&self, tokens: usize, position: usize) -> Shape {
        let reach = if tokens == 1 { usize::MAX } else { (position + tokens).next_power_of_two().max(1024) };
        Shape { tokens, context: reach.min(self.sizes.context), first_row: 0, top_k: None }
    }
}
