//! A mixture for which the host reads the routes, and streams only the wanted experts that are not cached.
//!
//! It costs round trips, and so serves only experts that are not pinned, or of which no stream holds a layer.

use super::{
    Offload, State,
    cache::ExpertSlot,
    streaming::{Stacks, expert_transfers},
};
use crate::{
    Result,
    backend::{Bindings, Buffer, Program, Shard, Step},
    graph::{Builder, Experts, Graph, MAX_EXPERTS},
    plan::slot_bytes,
};

/// In place of an expert's number, for a pick that something else computes.
const ELSEWHERE: f32 = MAX_EXPERTS as f32;

/// The buffers that a mixture reads and writes.
pub(super) struct MixtureBuffers {
    pub x: Buffer,
    /// The host can reach these.
    pub routes: Buffer,
    pub picks: usize,
    pub sum: Buffer,
}

/// A program over some slots for experts, with routes of its own that lead to them.
struct Pool {
    program: Box<dyn Program>,
    routes: Buffer,
    stacks: Stacks,
}

pub(super) struct Routed {
    experts: Experts,
    sources: Vec<Vec<Shard>>,
    routes: Buffer,
    /// Runs first and starts the sum: over the cache, or else over the first stream.
    opener: Pool,
    /// Over the two streams. Each adds to the sum.
    waves: Vec<Pool>,
    /// Experts in a stream.
    wave: usize,
}

impl Routed {
    pub fn compile(offload: &Offload, experts: Experts, buffers: &MixtureBuffers, bindings: &Bindings) -> Result<Self> {
        let pool = |memory: &Buffer, slots: usize, adds: bool| -> Result<Pool> {
            let held = experts.resized(0, slots);
            let routes = offload.backend.allocate_host(8 * bindings.tokens * buffers.picks)?;
            let mut bindings = Bindings {
                inputs: vec![buffers.x.clone(), routes.clone(), buffers.sum.clone()],
                outputs: vec![buffers.sum.clone()],
                ..bindings.clone()
            };
            let stacks = Stacks::new(held, memory)?;
            stacks.bind(&mut bindings);
            Ok(Pool {
                program: offload.backend.compile(&graph(held, buffers.picks, adds)?, &bindings)?,
                routes,
                stacks,
            })
        };
        let fits = |&slots: &usize| {
            let bindable = |stack: &crate::graph::Weight| stack.bytes() <= offload.backend.capabilities().max_shard();
            slot_bytes(&experts, slots) <= offload.streams[0].len()
                && experts.resized(0, slots).stacks().iter().all(bindable)
        };
        // With more than half a layer, no copy would overlap a product.
        let wave = (1..=experts.count.div_ceil(2)).take_while(fits).count();
        let cache = offload
            .state
            .lock()
            .caches
            .layers
            .get(&experts.gate.id)
            .map(|it| (it.memory.clone(), it.copies.experts.count));
        let (memory, slots) = cache.unwrap_or((offload.streams[0].clone(), wave));
        Ok(Self {
            experts,
            sources: experts.stacks().iter().map(|stack| bindings.weights[&stack.id].clone()).collect(),
            routes: buffers.routes.slice(0, 8 * bindings.tokens * buffers.picks)?,
            opener: pool(&memory, slots, false)?,
            waves: offload.streams.iter().map(|stream| pool(stream, wave, true)).collect::<Result<_>>()?,
            wave,
        })
    }

    /// All earlier work must be done. So is this on return, even after an error.
    pub fn run(&mut self, state: &mut State) -> Result<()> {
        let started = self.start(state);
        let pools = [&mut self.opener].into_iter().chain(&mut self.waves);
        pools.map(|pool| pool.program.wait()).fold(started, Result::and).and(state.uploader.finish())
    }

    fn start(&mut self, State { uploader, caches, .. }: &mut State) -> Result<()> {
        let routes: Vec<[f32; 2]> = bytemuck::pod_collect_to_vec(&self.routes.host()?.read()?);
        let Experts { first, count, gate, .. } = self.experts;
        let held = caches.layers.get(&gate.id).map(|layer| Vec::from_iter(layer.cache.held()));
        let mut is_lacking = vec![false; count];
        for expert in routes.iter().filter_map(|route| (route[1] as usize).checked_sub(first)).filter(|&it| it < count)
        {
            is_lacking[expert] = true;
        }
        held.iter().flatten().for_each(|it| is_lacking[it.expert] = false);
        let misses = Vec::from_iter((0..count).filter(|&expert| is_lacking[expert]));
        let mut waves = misses
            .chunks(self.wave)
            .map(|wave| Vec::from_iter(wave.iter().zip(0..).map(|(&expert, slot)| ExpertSlot { expert, slot })));
        let mut upload = |wave: &[ExpertSlot], pool: &Pool| {
            uploader.send(&expert_transfers(&self.experts, &self.sources, wave, &pool.stacks)?)?;
            uploader.finish()
        };

        let opens_in_stream = held.is_none();
        let opening = held.unwrap_or_else(|| waves.next().unwrap_or_default());
        if opens_in_stream {
            upload(&opening, &self.opener)?;
        }
        self.opener.run(&routes, first, &opening)?;
        // One wave is copied while the one before is computed.
        for (index, wave) in (1..).zip(waves) {
            if opens_in_stream && index == 2 {
                self.opener.program.wait()?;
            }
            let pool = &mut self.waves[index % 2];
            pool.program.wait()?;
            upload(&wave, pool)?;
            pool.run(&routes, first, &wave)?;
        }
        Ok(())
    }
}

impl Pool {
    /// Starts the picks of the `present` experts, which count from the `first`. Its last run must be done.
    fn run(&mut self, routes: &[[f32; 2]], first: usize, present: &[ExpertSlot]) -> Result<()> {
        let mut slots = vec![ELSEWHERE; MAX_EXPERTS];
        present.iter().for_each(|it| slots[first + it.expert] = it.slot as f32);
        let slot = |expert: f32| slots.get(expert as usize).copied().unwrap_or(ELSEWHERE);
        let ours = Vec::from_iter(routes.iter().map(|&[share, expert]| [share, slot(expert)]));
        self.routes.host()?.write()?.copy_from_slice(bytemuck::cast_slice(&ours));
        self.program.submit(Step::new(0, &[]))
    }
}

fn graph(experts: Experts, picks: usize, adds: bool) -> Result<Graph> {
    let mut graph = Builder::new();
    let x = graph.input(experts.gate.columns);
    let routes = graph.input(2 * picks);
    let earlier = adds.then(|| graph.input(experts.down.rows / experts.count));
    let mixed = graph.mixture(x, routes, experts);
    earlier.map(|earlier| graph.add(earlier, mixed));
    graph.finish()
}
