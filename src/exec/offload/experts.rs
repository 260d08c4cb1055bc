//! One mixture whose experts are in host memory. The host reads the routes, and gets each wanted
//! expert computed: from the cache, by streaming it to the device, or on the CPU.

use super::{
    Offload, State,
    cache::{ExpertCache, ExpertSlot},
};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Program, Shard, Step, Transfer},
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
    /// Whether the step uses each expert too seldom for a copy to pay.
    pub is_decoding: bool,
    /// The device's part of the result.
    pub sum: Buffer,
    /// The CPU's part, if it computes the misses.
    pub cpu_sum: Option<Buffer>,
}

/// A program over some slots for experts, with routes of its own that lead to them.
struct Pool {
    program: Box<dyn Program>,
    routes: Buffer,
    stacks: Vec<Buffer>,
    slots: usize,
}

pub(super) struct Routed {
    experts: Experts,
    sources: Vec<Vec<Shard>>,
    routes: Buffer,
    decoding: bool,
    /// Runs first and starts the sum: over the cache, or else over the first stream.
    opener: Pool,
    /// Over the two streams. Each adds to the sum.
    waves: Vec<Pool>,
    cpu: Option<Pool>,
}

impl Routed {
    pub fn compile(offload: &Offload, experts: Experts, buffers: &MixtureBuffers, bindings: &Bindings) -> Result<Self> {
        let own_routes = || offload.backend.allocate_host(8 * bindings.tokens * buffers.picks);
        let bind = |routes: &Buffer, out: &Buffer| Bindings {
            inputs: vec![buffers.x.clone(), routes.clone(), out.clone()],
            outputs: vec![out.clone()],
            ..bindings.clone()
        };
        let pool = |memory: &Buffer, slots: usize, adds: bool| -> Result<Pool> {
            let held = experts.resized(0, slots);
            let routes = own_routes()?;
            let mut bindings = bind(&routes, &buffers.sum);
            let mut stacks = Vec::new();
            let mut used = 0;
            for stack in held.stacks() {
                stacks.push(memory.slice(used, stack.bytes())?);
                used += stack.bytes().next_multiple_of(BUFFER_ALIGNMENT);
                bindings.weights.insert(stack.id, vec![Shard::new(0..stack.rows, stacks[stacks.len() - 1].clone())]);
            }
            Ok(Pool {
                program: offload.backend.compile(&graph(held, buffers.picks, adds)?, &bindings)?,
                routes,
                stacks,
                slots,
            })
        };
        let fits = |&slots: &usize| {
            let bindable = |stack: &crate::graph::Weight| stack.bytes() <= offload.backend.capabilities().max_shard();
            slot_bytes(&experts, slots) <= offload.streams[0].len()
                && experts.resized(0, slots).stacks().iter().all(bindable)
        };
        let wave = (1..=experts.count.div_ceil(2)).take_while(fits).count();
        let cache = offload.state.lock().caches.get(&experts.gate.id).map(|it| (it.memory.clone(), it.slots()));
        let (memory, slots) = cache.unwrap_or((offload.streams[0].clone(), wave));
        let cpu = buffers.cpu_sum.as_ref().map(|out| {
            let routes = own_routes()?;
            let program = offload.compile_on_cpu(&graph(experts, buffers.picks, false)?, bind(&routes, out))?;
            Ok::<_, crate::Error>(Pool { program, routes, stacks: Vec::new(), slots: 0 })
        });
        let streams = offload.streams.iter().filter(|_| cpu.is_none());
        Ok(Self {
            experts,
            sources: experts.stacks().iter().map(|stack| bindings.weights[&stack.id].clone()).collect(),
            routes: buffers.routes.slice(0, 8 * bindings.tokens * buffers.picks)?,
            decoding: buffers.is_decoding,
            opener: pool(&memory, slots, false)?,
            waves: streams.map(|stream| pool(stream, wave, true)).collect::<Result<_>>()?,
            cpu: cpu.transpose()?,
        })
    }

    /// All earlier work must be done. The device may still be at work on return.
    pub fn run(&mut self, state: &mut State) -> Result<()> {
        let routes: Vec<[f32; 2]> = bytemuck::pod_collect_to_vec(&self.routes.host()?.read()?);
        let ours = self.experts.first..self.experts.first + self.experts.count;
        let mut misses = Vec::from_iter(routes.iter().map(|route| route[1] as usize).filter(|it| ours.contains(it)));
        misses.sort_unstable();
        misses.dedup();

        let State { uploader, caches, traffic } = state;
        let mut cache = caches.get_mut(&self.experts.gate.id);
        let mut present = cache.as_mut().map_or(Vec::new(), |cache| cache.take_hits(&mut misses));
        if cache.is_some() {
            traffic.expert_lookups += present.len() + misses.len();
            traffic.expert_hits += present.len();
        }
        let arrivals = self.arrivals(cache.as_deref_mut(), &misses);
        let transfers = self.transfers(&arrivals, &self.opener)?;
        if let Some(cpu) = &mut self.cpu {
            // The arrivals are for later tokens, and cross the bus while the CPU works.
            self.opener.run(&routes, &present)?;
            uploader.send(&transfers)?;
            return cpu
                .run(&routes, &Vec::from_iter(misses.into_iter().map(|expert| ExpertSlot { expert, slot: expert })));
        }

        uploader.send(&transfers).and_then(|()| uploader.finish())?;
        misses.drain(..arrivals.len());
        present.extend(arrivals);
        self.opener.run(&routes, &present)?;
        // One wave is copied while the one before is computed.
        for (index, wave) in (1..).zip(misses.chunks(self.waves[0].slots)) {
            if cache.is_none() && index == 2 {
                self.opener.program.wait()?;
            }
            let present = in_order(wave, wave.len());
            self.waves[index % 2].program.wait()?;
            uploader.send(&self.transfers(&present, &self.waves[index % 2])?).and_then(|()| uploader.finish())?;
            self.waves[index % 2].run(&routes, &present)?;
        }
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        [&mut self.opener].into_iter().chain(&mut self.waves).chain(&mut self.cpu).try_for_each(|it| it.program.wait())
    }

    /// The slots in the opener of as many of the first `misses` as should be copied there.
    fn arrivals(&self, cache: Option<&mut ExpertCache>, misses: &[usize]) -> Vec<ExpertSlot> {
        let Some(cache) = cache else { return in_order(misses, self.opener.slots) };
        let most = match (self.decoding, cache.is_full()) {
            // A prompt wants nearly all experts, and would only stir a full cache.
            (false, true) => 0,
            // Copying every miss would make the bus, and not the CPU, set the pace.
            (true, true) if self.cpu.is_some() => misses.len().div_ceil(4),
            _ => misses.len(),
        };
        misses[..most].iter().map_while(|&expert| cache.admit(expert)).collect()
    }

    fn transfers(&self, present: &[ExpertSlot], pool: &Pool) -> Result<Vec<Transfer>> {
        let mut transfers = Vec::new();
        for ((stack, shards), target) in self.experts.stacks().iter().zip(&self.sources).zip(&pool.stacks) {
            let rows = stack.rows / self.experts.count;
            let bytes = stack.bytes() / self.experts.count;
            for &ExpertSlot { expert, slot } in present {
                let row = (expert - self.experts.first) * rows;
                let shard = &shards[shards.partition_point(|shard| shard.rows.end <= row)];
                let source = shard.buffer.slice((row - shard.rows.start) * stack.row_bytes(), bytes)?;
                transfers.push(Transfer::new(source, &target.slice(slot * bytes, bytes)?)?);
            }
        }
        Ok(transfers)
    }
}

impl Pool {
    /// Starts the picks of the `present` experts. Its last run must be done.
    fn run(&mut self, routes: &[[f32; 2]], present: &[ExpertSlot]) -> Result<()> {
        let slot =
            |expert: f32| present.iter().find(|it| it.expert == expert as usize).map_or(ELSEWHERE, |it| it.slot as f32);
        let ours = Vec::from_iter(routes.iter().map(|&[share, expert]| [share, slot(expert)]));
        self.routes.host()?.write()?.copy_from_slice(bytemuck::cast_slice(&ours));
        self.program.submit(Step::new(0, &[]))
    }
}

/// The first `experts`, in as many `slots`.
fn in_order(experts: &[usize], slots: usize) -> Vec<ExpertSlot> {
    experts.iter().zip(0..slots).map(|(&expert, slot)| ExpertSlot { expert, slot }).collect()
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
