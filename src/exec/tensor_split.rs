//! A split by tensors: every device computes a part of each block's sum, and then reads all the parts from
//! shared host memory. Each adds them up in the same order, so results repeat.
//!
//! A device is given its whole pass at once. At each exchange its thread only hears that its part is there, meets
//! the others, and lets it go on. Vulkan shares a semaphore between two cards only within one device group.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Pass, Split, Wanted,
    device::{DeviceState, Ends},
    host_store::HostStore,
    offload::{Leg, Offload},
    programs::{ProgramCache, Shape},
    rendezvous::Rendezvous,
};
use crate::{
    Error, Result,
    backend::{Batch, Buffer, SharedHost},
    graph::Value,
    network::Network,
    plan::StateLayout,
    threads::Crew,
};

pub(super) struct TensorSplit {
    devices: Vec<Member>,
    all_reduces: Vec<AllReduce>,
    exchange: ExchangeBuffer,
    crew: Arc<Crew>,
    /// The devices' [turns](crate::backend::Timeline::turn), in the one order in which all splits take them.
    turns: Vec<Arc<Mutex<()>>>,
    batch: usize,
    has_tail: bool,
    /// All devices work on one pass at once, so it starts only when it is to be finished.
    submitted: Option<Pass>,
}

struct Member {
    /// For what comes before each all-reduce, and then for what leaves the head's input. Some have nothing to do.
    stages: Vec<Option<ProgramCache>>,
    store: HostStore,
    offload: Arc<Offload>,
}

struct AllReduce {
    value: Value,
    /// The residual stream, which each device keeps meanwhile.
    stream: Option<Value>,
    /// The devices that have a part.
    contributors: Vec<usize>,
}

/// A slot for each device, twice: one all-reduce's parts are written while the last one's are read.
struct ExchangeBuffer {
    memory: SharedHost,
    row_bytes: usize,
    slot_bytes: usize,
}

impl ExchangeBuffer {
    fn offset(&self, all_reduce: usize, writer: usize) -> usize {
        (all_reduce % 2 * self.memory.views.len() + writer) * self.slot_bytes
    }

    fn slot(&self, viewer: usize, all_reduce: usize, writer: usize) -> Result<Buffer> {
        self.memory.views[viewer].slice(self.offset(all_reduce, writer), self.slot_bytes)
    }

    /// Copies a part to the devices that do not share the writer's memory.
    fn publish(&self, all_reduce: usize, writer: usize, tokens: usize) -> Result<()> {
        let offset = self.offset(all_reduce, writer);
        (0..self.memory.views.len())
            .try_for_each(|reader| self.memory.relay(writer, reader, offset, tokens * self.row_bytes))
    }
}

impl TensorSplit {
    pub fn new(
        whole: &Network,
        devices: &[DeviceState<'_>],
        imports: &[bool],
        layout: StateLayout,
        crew: Arc<Crew>,
    ) -> Result<Self> {
        let slot_bytes = layout.sizes.batch_bytes(whole.width());
        let backends = Vec::from_iter(devices.iter().map(|device| device.placed.backend()));
        let memory = SharedHost::new(&backends, 2 * devices.len() * slot_bytes, |device| imports[device])?;
        let exchange = ExchangeBuffer { memory, row_bytes: 4 * whole.width(), slot_bytes };
        let parts = Vec::from_iter(devices.iter().map(|device| Vec::from_iter(device.placed.network.blocks())));
        let all_reduces = Vec::from_iter(whole.blocks().enumerate().filter_map(|(index, block)| {
            let contributors = (0..devices.len()).filter(|&device| !parts[device][index].sums.is_empty()).collect();
            Some(AllReduce { value: block.all_reduce?, stream: block.stream, contributors })
        }));

        let stage = |device: usize, index: usize| -> Result<Option<ProgramCache>> {
            let state = &devices[device];
            let next = all_reduces.get(index);
            let stream = next.map_or(Some(whole.result(whole.head() - 1)), |next| next.stream);
            // A stage that does not overwrite its input needs no copies. The last leaves the head's input.
            let hidden = |stage: usize| [&state.hidden, &state.spare_hidden][(all_reduces.len() - stage) % 2].clone();
            let mut outputs = Vec::from_iter(stream.map(|value| (value, hidden(index))));
            if let Some(next) = next.filter(|next| next.contributors.contains(&device)) {
                outputs.push((next.value, exchange.slot(device, index, device)?));
            }
            let given = |value: Value| match index.checked_sub(1).map(|last| (last, &all_reduces[last])) {
                Some((number, last)) if last.stream == Some(value) => vec![Ok(hidden(number))],
                Some((number, last)) if last.value == value => {
                    last.contributors.iter().map(|&writer| exchange.slot(device, number, writer)).collect()
                }
                _ => Vec::new(),
            };
            let (values, outputs): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
            let (graph, sources) = state.placed.network.graph.extract(&values, |value| given(value).len());
            let inputs = sources.into_iter().flat_map(given).collect::<Result<_>>()?;
            Ok((!values.is_empty()).then(|| state.programs(graph, [Ends { inputs, outputs }])))
        };
        let member = |device: usize| {
            let stages = (0..=all_reduces.len()).map(|index| stage(device, index)).collect::<Result<_>>()?;
            Ok(Member { stages, store: devices[device].host_store(), offload: devices[device].offload.clone() })
        };
        let turns = turns(devices);
        let devices: Vec<Member> = (0..devices.len()).map(member).collect::<Result<_>>()?;
        // The tail is the last all-reduce's block, which must treat each row on its own.
        let is_by_row = |member: &Member| member.stages.iter().rev().take(2).flatten().all(|it| it.graph.is_by_row());
        let has_tail = all_reduces.len() > 1 && devices.iter().all(is_by_row);
        Ok(Self { devices, all_reduces, exchange, crew, turns, batch: layout.sizes.batch, has_tail, submitted: None })
    }

    /// For each of a device's stages. The tail takes the last row, and leaves its results in the first.
    fn shapes(&self, pass: &Pass) -> Vec<Shape> {
        let last = self.all_reduces.len();
        let mut shapes = vec![Shape::of_batch(&pass.batch); last + 1];
        if pass.wanted != Wanted::AllRows {
            shapes[last - 1] = Shape::of_rows(pass.batch.tokens.len() - 1, 1);
            shapes[last] = Shape::of_rows(0, 1);
        }
        shapes
    }
}

fn turns(devices: &[DeviceState<'_>]) -> Vec<Arc<Mutex<()>>> {
    let mut turns = Vec::from_iter(devices.iter().filter_map(|device| device.offload.turn()));
    turns.sort_by_key(Arc::as_ptr);
    // A device that takes part twice would wait for itself.
    if turns.windows(2).any(|pair| Arc::ptr_eq(&pair[0], &pair[1])) {
        devices.iter().for_each(|device| device.offload.give_up_timeline());
        turns.clear();
    }
    turns
}

impl Split for TensorSplit {
    fn depth(&self) -> usize {
        1
    }

    fn step_size(&self, _: usize) -> usize {
        self.batch
    }

    fn has_tail(&self) -> bool {
        self.has_tail
    }

    fn warm_up(&mut self, pass: &Pass) -> Result<()> {
        let shapes = self.shapes(pass);
        for (stage, shape) in self.devices.iter_mut().flat_map(|member| member.stages.iter_mut().zip(&shapes)) {
            stage.iter_mut().try_for_each(|stage| stage.program(shape.clone()).map(drop))?;
        }
        Ok(())
    }

    fn submit(&mut self, pass: Pass) -> Result<()> {
        self.submitted = Some(pass);
        Ok(())
    }

    fn finish(&mut self) -> Result<usize> {
        let pass = self.submitted.take().ok_or_else(|| Error::invalid_input("no pass is in flight"))?;
        let Pass { moves, batch, .. } = &pass;
        let _span =
            tracing::debug_span!("step", position = batch.spans[0].position, tokens = batch.tokens.len()).entered();
        let shapes = self.shapes(&pass);
        let no_tokens = Batch::default();
        let meeting = Rendezvous::new(self.devices.len());
        let work = |device: usize, member: &mut Member| {
            member.store.apply(moves)?;
            let mut legs = Vec::new();
            for (index, (stage, shape)) in member.stages.iter_mut().zip(&shapes).enumerate() {
                // The tail has a row of its own, and no tokens.
                let batch = if shape.tokens() == batch.tokens.len() { batch } else { &no_tokens };
                if let Some(stage) = stage {
                    legs.push(Leg::Step(stage.program(shape.clone())?, batch));
                }
                legs.extend((index < self.all_reduces.len()).then_some(Leg::Meeting(index)));
            }
            member.offload.run(legs, &|index| {
                if self.all_reduces[index].contributors.contains(&device) {
                    self.exchange.publish(index, device, shapes[index].tokens())?;
                }
                meeting.meet(index)
            })
        };
        let _turns = Vec::from_iter(self.turns.iter().map(|turn| turn.lock()));
        // A guest that is dropped early, after an error, releases the others.
        let guests = self.devices.iter_mut().enumerate().map(|member| (member, meeting.guest()));
        self.crew.each(guests, |((device, member), guest)| work(device, member).map(|()| guest.finish()))?;
        Ok(shapes[self.all_reduces.len()].tokens() - 1)
    }

    /// Every stage has been waited for.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn abandon(&mut self) {
        self.submitted = None;
    }
}
