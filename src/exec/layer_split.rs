//! A split by layers: each device hands its result to the next through shared host memory.
//!
//! Every device but the last has a worker, so that they go on with later passes while the caller takes the oldest
//! through the last device, and samples.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::{
    Pass, Split, Wanted,
    device::{DeviceState, Ends},
    host_store::HostStore,
    pipeline::Pipeline,
    programs::{ProgramCache, Shape},
};
use crate::{
    Error, Result,
    backend::{Batch, BatchProgram, Buffer, Pending, SharedHost},
    network::StemAndTail,
    plan::StateLayout,
};

/// Devices idle while a pipeline fills and drains. So many passes for each make that a small share.
const PASSES_PER_DEVICE: usize = 8;

pub(super) struct LayerSplit {
    /// Started when two passes are first in flight.
    workers: Option<Pipeline<Job>>,
    /// All devices but the last. A pass that is alone takes them on the caller's thread, which wakes no other.
    earlier: Vec<Arc<Mutex<Stage>>>,
    last: Stage,
    /// What the last device leaves out unless all rows are wanted.
    tail: Option<ProgramCache>,
    /// The oldest first. The workers have the first `sent`.
    in_flight: VecDeque<Job>,
    sent: usize,
    batch: usize,
    /// A prompt's passes are multiples of this many tokens.
    grain: usize,
}

#[derive(Clone)]
struct Job {
    pass: Arc<Pass>,
    /// Each pass in flight has a side of its own in every hand-over.
    side: usize,
}

/// One device's layers.
struct Stage {
    programs: ProgramCache,
    store: HostStore,
    /// Where the host puts the network's own input, if it has one. Such a network is on one device.
    input: Option<Buffer>,
    hand_over: Option<HandOver>,
}

/// Host memory that one device writes, and the next reads.
struct HandOver {
    memory: SharedHost,
    row_bytes: usize,
    side_bytes: usize,
}

impl Stage {
    fn shape(pass: &Pass, side: usize) -> Shape {
        Shape { side, stem_only: pass.wanted != Wanted::AllRows, ..Shape::of_batch(&pass.batch) }
    }

    /// Without a hand-over, the device may still be at work on return.
    fn run(&mut self, Job { pass, side }: &Job) -> Result<()> {
        let tokens = pass.batch.tokens.len();
        let _span = tracing::debug_span!("step", position = pass.batch.spans[0].position, tokens).entered();
        if !pass.moves.is_empty() {
            self.programs.wait()?;
            self.store.apply(&pass.moves)?;
        }
        if let Some(input) = &self.input {
            self.programs.wait()?;
            input.host()?.slice(0, 4 * pass.input.len())?.write()?.copy_from_slice(bytemuck::cast_slice(&pass.input));
        }
        let program = self.programs.program(Self::shape(pass, *side))?;
        program.submit(&pass.batch)?;
        let Some(HandOver { memory, row_bytes, side_bytes }) = &self.hand_over else { return Ok(()) };
        program.wait()?;
        memory.relay(0, 1, side * side_bytes, tokens * row_bytes)
    }
}

/// One pass for each device, and one more so that a device that is ahead need not wait.
fn depth(devices: usize) -> usize {
    if devices == 1 { 1 } else { devices + 1 }
}

impl LayerSplit {
    pub fn new(devices: &[DeviceState<'_>], imports: &[bool], layout: StateLayout) -> Result<Self> {
        let network = &devices[0].placed.network;
        let sides = depth(devices.len());
        let row_bytes = 4 * network.width();
        let side_bytes = layout.sizes.batch_bytes(network.width());
        let stage =
            |device: &DeviceState<'_>, before: Option<&SharedHost>, after: Option<SharedHost>| -> Result<Stage> {
                let input_bytes = network.graph.input_widths().next().map(|width| layout.sizes.batch_bytes(width));
                let own_input = input_bytes.map(|bytes| device.placed.backend().allocate_host(bytes)).transpose()?;
                let ends = |side: usize| {
                    let view = |memory: &SharedHost, end: usize| memory.views[end].slice(side * side_bytes, side_bytes);
                    let input = before.map(|memory| view(memory, 1)).transpose()?.or_else(|| own_input.clone());
                    let output = after.as_ref().map_or(Ok(device.hidden.clone()), |memory| view(memory, 0))?;
                    Ok(Ends { inputs: Vec::from_iter(input), outputs: vec![output] })
                };
                let sections = &device.placed.sections;
                let graph = network.piece(sections.start..sections.end.min(network.head()));
                Ok(Stage {
                    programs: device.programs(graph, (0..sides).map(ends).collect::<Result<Vec<_>>>()?),
                    store: device.host_store(),
                    input: own_input,
                    hand_over: after.map(|memory| HandOver { memory, row_bytes, side_bytes }),
                })
            };
        fn last_hand_over(stages: &[Stage]) -> Option<&SharedHost> {
            Some(&stages.last()?.hand_over.as_ref()?.memory)
        }
        let mut earlier = Vec::new();
        for (pair, imports) in devices.windows(2).zip(imports.windows(2)) {
            let backends = [pair[0].placed.backend(), pair[1].placed.backend()];
            let memory = SharedHost::new(&backends, sides * side_bytes, |end| imports[end])?;
            earlier.push(stage(&pair[0], last_hand_over(&earlier), Some(memory))?);
        }
        let last_device = &devices[devices.len() - 1];
        let mut last = stage(last_device, last_hand_over(&earlier), None)?;
        let tail = network.stem_and_tail(last_device.placed.sections.start).map(|StemAndTail { stem, tail }| {
            last.programs.stem = Some(stem);
            let hidden = vec![last_device.hidden.clone()];
            last_device.programs(tail, [Ends { inputs: hidden.clone(), outputs: hidden }])
        });

        let batch = layout.sizes.batch;
        // Streamed weights cross the bus once a pass, so those passes stay as large as can be.
        let grain = match devices.len() == 1 || devices.iter().any(|device| device.offload.streams()) {
            true => batch,
            false => devices.iter().map(|it| it.placed.backend().capabilities().efficient_batch).fold(1, usize::max),
        };
        let earlier = earlier.into_iter().map(|stage| Arc::new(Mutex::new(stage))).collect();
        Ok(Self { workers: None, earlier, last, tail, in_flight: VecDeque::new(), sent: 0, batch, grain })
    }

    fn workers(&mut self) -> Result<&mut Pipeline<Job>> {
        let start = || Pipeline::new(self.earlier.iter().cloned().map(|stage| move |job: &Job| stage.lock().run(job)));
        let workers = self.workers.take().map_or_else(start, Ok)?;
        Ok(self.workers.insert(workers))
    }
}

impl Split for LayerSplit {
    fn depth(&self) -> usize {
        depth(self.earlier.len() + 1)
    }

    fn step_size(&self, tokens: usize) -> usize {
        let passes = PASSES_PER_DEVICE * (self.earlier.len() + 1);
        tokens.div_ceil(passes).next_multiple_of(self.grain).clamp(1, self.batch)
    }

    fn has_tail(&self) -> bool {
        self.tail.is_some()
    }

    fn warm_up(&mut self, pass: &Pass) -> Result<()> {
        for stage in &self.earlier {
            stage.lock().programs.program(Stage::shape(pass, 0))?;
        }
        self.last.programs.program(Stage::shape(pass, 0))?;
        let tail = self.tail.as_mut().filter(|_| pass.wanted == Wanted::LastRow);
        tail.map_or(Ok(()), |tail| tail.program(Shape::of_rows(pass.batch.tokens.len() - 1, 1)).map(drop))
    }

    fn submit(&mut self, pass: Pass) -> Result<()> {
        if !self.earlier.is_empty() {
            // The last device may still be reading the side that this pass gets.
            self.last.programs.wait()?;
        }
        let is_free = |side: &usize| self.in_flight.iter().all(|job| job.side != *side);
        let side =
            (0..self.depth()).find(is_free).ok_or_else(|| Error::invalid_input("too many passes are in flight"))?;
        self.in_flight.push_back(Job { pass: Arc::new(pass), side });
        while self.in_flight.len() > 1 && self.sent < self.in_flight.len() {
            let job = self.in_flight[self.sent].clone();
            self.workers()?.send(job);
            self.sent += 1;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<usize> {
        let job = self.in_flight.pop_front().ok_or_else(|| Error::invalid_input("no pass is in flight"))?;
        if self.sent > 0 {
            self.sent -= 1;
            self.workers()?.receive()?;
        } else {
            self.earlier.iter().try_for_each(|stage| stage.lock().run(&job))?;
        }
        self.last.run(&job)?;
        let last_row = job.pass.batch.tokens.len() - 1;
        match self.tail.as_mut().filter(|_| job.pass.wanted == Wanted::LastRow) {
            Some(tail) => tail.program(Shape::of_rows(last_row, 1))?.submit(&Batch::default()).map(|()| 0),
            None => Ok(last_row),
        }
    }

    fn wait(&mut self) -> Result<()> {
        self.last.programs.wait()?;
        self.tail.iter_mut().try_for_each(ProgramCache::wait)
    }

    fn abandon(&mut self) {
        for _ in 0..std::mem::take(&mut self.sent) {
            let _ = self.workers().and_then(Pipeline::receive);
        }
        self.in_flight.clear();
    }
}
