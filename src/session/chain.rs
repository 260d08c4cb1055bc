//! A split by layers: each device hands its result to the next through shared host memory.

use std::sync::mpsc::{Receiver, Sender, channel};

use super::{
    Canceller,
    lane::Lane,
    stage::{Shape, Stage, Wanted},
};
use crate::{
    Error, Result,
    backend::{SharedHost, Step},
    plan::Sizes,
    threads,
};

/// A hand-over has two sides, so that one is written while the other is read.
const SIDES: usize = 2;
/// Devices idle while a pipeline fills and drains. So many steps for each make that a small share.
const STEPS_PER_DEVICE: usize = 8;

pub(super) struct Chain {
    stages: Vec<Stage>,
    /// What the last stage leaves out when only the last row is wanted.
    tail: Option<Stage>,
    /// Between each device and the next.
    hand_overs: Vec<SharedHost>,
    layout: Layout,
    /// A prompt's steps are multiples of this many tokens.
    grain: usize,
}

#[derive(Clone, Copy)]
struct Layout {
    sizes: Sizes,
    row_bytes: usize,
    side_bytes: usize,
}

/// One end of a hand-over. Each message passes a side to the other end.
struct Link(Sender<()>, Receiver<()>);

impl Link {
    /// The other end is gone only after an error of its own, which is the one to report.
    fn take(&self) -> Result<()> {
        self.1.recv().map_err(|_| Error::Cancelled)
    }

    fn give(&self) {
        let _ = self.0.send(());
    }
}

/// A device's place in the pipeline.
struct Station<'a> {
    stage: &'a mut Stage,
    before: Option<Link>,
    after: Option<(Link, &'a SharedHost)>,
}

impl Chain {
    pub fn new(lanes: &[Lane<'_>], imports: &[bool], sizes: Sizes) -> Result<Self> {
        let row_bytes = 4 * lanes[0].share.network.width();
        let side_bytes = sizes.batch_bytes(lanes[0].share.network.width());
        let hand_overs = lanes.windows(2).zip(imports.windows(2)).map(|(pair, imports)| {
            SharedHost::new(&[pair[0].share.backend(), pair[1].share.backend()], SIDES * side_bytes, |it| imports[it])
        });
        let hand_overs = hand_overs.collect::<Result<Vec<_>>>()?;
        let stages = lanes.iter().enumerate().map(|(index, lane)| {
            let side = |side: usize| {
                let view =
                    |hand_over: &SharedHost, end: usize| hand_over.views[end].slice(side * side_bytes, side_bytes);
                let input = index.checked_sub(1).map(|before| view(&hand_overs[before], 1)).transpose()?;
                let output = hand_overs.get(index).map_or(Ok(lane.hidden.clone()), |after| view(after, 0))?;
                Ok((Vec::from_iter(input), vec![output]))
            };
            let (network, sections) = (&lane.share.network, &lane.share.sections);
            let graph = network.piece(sections.start..sections.end.min(network.sections() - 1));
            Ok(lane.stage(graph, (0..SIDES).map(side).collect::<Result<Vec<_>>>()?))
        });
        // Streamed weights cross the bus once a step, so those steps stay as large as can be.
        let grain = match lanes.len() == 1 || lanes.iter().any(|lane| lane.offload.streams()) {
            true => sizes.batch,
            false => lanes.iter().map(|lane| lane.share.backend().capabilities().efficient_batch).fold(1, usize::max),
        };
        let mut stages = stages.collect::<Result<Vec<_>>>()?;
        let tail = stages.last_mut().zip(lanes.last()).and_then(|(stage, lane)| {
            let (stem, tail) = stage.graph.split_off_tail()?;
            stage.stem = Some(stem);
            Some(lane.stage(tail, [(vec![lane.hidden.clone()], vec![lane.hidden.clone()])]))
        });
        Ok(Self { stages, tail, hand_overs, layout: Layout { sizes, row_bytes, side_bytes }, grain })
    }

    /// How many tokens of a prompt go into one step.
    pub fn step_size(&self, tokens: usize) -> usize {
        let wanted = tokens.div_ceil(STEPS_PER_DEVICE * self.stages.len()).next_multiple_of(self.grain);
        wanted.clamp(1, self.layout.sizes.batch)
    }

    pub fn stages(&mut self) -> impl Iterator<Item = &mut Stage> {
        self.stages.iter_mut().chain(&mut self.tail)
    }

    pub fn has_tail(&self) -> bool {
        self.tail.is_some()
    }

    pub fn warm_up(&mut self, tokens: usize, wanted: Wanted) -> Result<()> {
        let context = self.layout.sizes.context;
        for stage in &mut self.stages {
            stage.program(Shape::of_step(0, tokens, context, wanted))?;
        }
        let tail = self.tail.as_mut().filter(|_| wanted == Wanted::LastRow);
        tail.map_or(Ok(()), |tail| tail.program(Shape::of_row(tokens - 1, context)).map(drop))
    }

    /// Completes one row of a step that stopped before the tail.
    pub fn finish_row(&mut self, row: usize) -> Result<()> {
        let shape = Shape::of_row(row, self.layout.sizes.context);
        self.tail.iter_mut().try_for_each(|tail| tail.program(shape)?.submit(Step::new(0, &[])))
    }

    /// Takes one step through the devices in turn. The last may still be at work on return.
    pub fn step(&mut self, position: usize, tokens: &[u32], wanted: Wanted) -> Result<()> {
        let shape = Shape::of_step(position, tokens.len(), self.layout.sizes.context, wanted);
        for index in 0..self.stages.len() {
            // The next device may still be reading the last step's hand-over.
            self.stages.get_mut(index + 1).map_or(Ok(()), Stage::wait)?;
            let program = self.stages[index].program(shape)?;
            program.submit(Step::new(position, tokens))?;
            if let Some(hand_over) = self.hand_overs.get(index) {
                program.wait()?;
                hand_over.relay(0, 1, 0, tokens.len() * self.layout.row_bytes)?;
            }
        }
        Ok(())
    }

    /// Takes several steps, with every device at work on another. `done` hears of each step's tokens
    /// once the last device has finished it.
    pub fn pipeline(
        &mut self,
        position: usize,
        tokens: &[u32],
        wanted: Wanted,
        canceller: &Canceller,
        done: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.stages().try_for_each(Stage::wait)?;
        let (size, layout, sides) = (self.step_size(tokens.len()), self.layout, SIDES.min(self.stages.len()));
        let (mut stations, mut before) = (Vec::new(), None);
        for (index, stage) in self.stages.iter_mut().enumerate() {
            let ((full, filled), (free, freed)) = (channel(), channel());
            let reader = Link(free, filled);
            (0..SIDES).for_each(|_| reader.give());
            let after = self.hand_overs.get(index).map(|hand_over| (Link(full, freed), hand_over));
            stations.push(Station { stage, before: before.replace(reader), after });
        }
        let work = |Station { stage, before, after }: Station<'_>, done: &mut dyn FnMut(usize) -> Result<()>| {
            for (index, batch) in tokens.chunks(size).enumerate() {
                before.as_ref().map_or_else(|| canceller.check(), Link::take)?;
                after.iter().try_for_each(|(link, _)| link.take())?;
                let (position, side) = (position + index * size, index % sides);
                let _span = tracing::debug_span!("step", position, tokens = batch.len()).entered();
                let shape = Shape::of_step(position, batch.len(), layout.sizes.context, wanted);
                let program = stage.program(Shape { side, ..shape })?;
                program.submit(Step::new(position, batch)).and_then(|()| program.wait())?;
                before.iter().for_each(Link::give);
                if let Some((link, hand_over)) = &after {
                    hand_over.relay(0, 1, side * layout.side_bytes, batch.len() * layout.row_bytes)?;
                    link.give();
                }
                done(batch.len())?;
            }
            Ok(())
        };
        let Some(last) = stations.pop() else { return Ok(()) };
        let others = || threads::each(stations, |station| work(station, &mut |_| Ok(())));
        threads::both(|| work(last, done), others).map(drop)
    }
}
