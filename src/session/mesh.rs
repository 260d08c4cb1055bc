//! A split by tensors: every device computes a part of each joint, and then reads all the parts from
//! shared host memory. Each adds them up in the same order, so results repeat.

use super::{
    lane::Lane,
    rendezvous::Rendezvous,
    stage::{Shape, Stage, Wanted},
};
use crate::{
    Result,
    backend::{Buffer, SharedHost, Step},
    graph::{Graph, Op, Value},
    plan::Sizes,
    threads,
};

pub(super) struct Mesh {
    /// For each device, a stage that ends in each joint, and one that leaves the head's input.
    devices: Vec<Vec<Option<Stage>>>,
    /// For each joint, the devices that have a part of it.
    contributors: Vec<Vec<usize>>,
    board: Board,
    context: usize,
}

/// A slot for each device, twice: one joint's parts are written while the last one's are read.
struct Board {
    memory: SharedHost,
    row_bytes: usize,
    slot_bytes: usize,
}

impl Board {
    fn offset(&self, joint: usize, writer: usize) -> usize {
        (joint % 2 * self.memory.views.len() + writer) * self.slot_bytes
    }

    fn slot(&self, viewer: usize, joint: usize, writer: usize) -> Result<Buffer> {
        self.memory.views[viewer].slice(self.offset(joint, writer), self.slot_bytes)
    }

    /// Copies a part to the devices that do not share the writer's memory.
    fn publish(&self, joint: usize, writer: usize, tokens: usize) -> Result<()> {
        let relay = |reader| self.memory.relay(writer, reader, self.offset(joint, writer), tokens * self.row_bytes);
        (0..self.memory.views.len()).try_for_each(relay)
    }
}

impl Mesh {
    pub fn new(whole: &Graph, joints: &[Value], lanes: &[Lane<'_>], imports: &[bool], sizes: Sizes) -> Result<Self> {
        let network = &lanes[0].share.network;
        let (row_bytes, end) = (4 * network.width(), Value(network.cuts[network.sections() - 1] - 1));
        let slot_bytes = sizes.batch_bytes(network.width());
        let backends = Vec::from_iter(lanes.iter().map(|lane| lane.share.backend()));
        let memory = SharedHost::new(&backends, 2 * lanes.len() * slot_bytes, |device| imports[device])?;
        let board = Board { memory, row_bytes, slot_bytes };
        let has_part =
            |device: usize, joint| !matches!(lanes[device].share.network.graph.node(joint).op, Op::Input { .. });
        let contributors = joints.iter().map(|&joint| (0..lanes.len()).filter(|&it| has_part(it, joint)).collect());
        let contributors: Vec<Vec<usize>> = contributors.collect();
        let residuals = Vec::from_iter(joints.iter().map(|&joint| residual_at(whole, joint)).chain([Some(end)]));

        let stage = |device: usize, index: usize| {
            let (lane, last) = (&lanes[device], index.checked_sub(1));
            let mut outputs = Vec::from_iter(residuals[index].map(|value| (value, lane.hidden.clone())));
            if contributors.get(index).is_some_and(|all| all.contains(&device)) {
                outputs.push((joints[index], board.slot(device, index, device)?));
            }
            let parts = |value: Value| match last {
                Some(last) if residuals[last] == Some(value) => vec![Ok(lane.hidden.clone())],
                Some(last) if joints[last] == value => {
                    contributors[last].iter().map(|&it| board.slot(device, last, it)).collect()
                }
                _ => Vec::new(),
            };
            let (values, outputs): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
            let (graph, sources) = lane.share.network.graph.extract(&values, |value| parts(value).len());
            let inputs = sources.into_iter().flat_map(parts).collect::<Result<_>>()?;
            Ok((!values.is_empty()).then(|| lane.stage(graph, [(inputs, outputs)])))
        };
        let devices = (0..lanes.len()).map(|device| (0..=joints.len()).map(|index| stage(device, index)).collect());
        Ok(Self { devices: devices.collect::<Result<_>>()?, contributors, board, context: sizes.context })
    }

    pub fn stages(&mut self) -> impl Iterator<Item = &mut Stage> {
        self.devices.iter_mut().flatten().flatten()
    }

    /// Whether the last joint treats each row on its own, as a feed-forward does.
    pub fn has_tail(&self) -> bool {
        let by_row = |stage: &Stage| stage.graph.caches().next().is_none();
        let joints = self.contributors.len();
        joints > 1 && self.devices.iter().all(|stages| stages[joints - 1..].iter().flatten().all(by_row))
    }

    pub fn warm_up(&mut self, tokens: usize, wanted: Wanted) -> Result<()> {
        let shapes = self.shapes(0, tokens, wanted);
        for (stage, &shape) in self.devices.iter_mut().flat_map(|stages| stages.iter_mut().zip(&shapes)) {
            stage.iter_mut().try_for_each(|stage| stage.program(shape).map(drop))?;
        }
        Ok(())
    }

    /// For each of a device's stages. The tail takes the last row, and leaves its results in the first.
    fn shapes(&self, position: usize, tokens: usize, wanted: Wanted) -> Vec<Shape> {
        let joints = self.contributors.len();
        let mut shapes = vec![Shape::of_step(position, tokens, self.context, Wanted::AllRows); joints + 1];
        if wanted == Wanted::LastRow {
            shapes[joints - 1] = Shape::of_row(tokens - 1, self.context);
            shapes[joints] = Shape::of_row(0, self.context);
        }
        shapes
    }

    pub fn step(&mut self, position: usize, tokens: &[u32], wanted: Wanted) -> Result<()> {
        let shapes = self.shapes(position, tokens.len(), wanted);
        let meeting = Rendezvous::new(self.devices.len());
        let work = |device: usize, stages: &mut [Option<Stage>]| {
            for (index, (stage, &shape)) in stages.iter_mut().zip(&shapes).enumerate() {
                if let Some(stage) = stage {
                    let program = stage.program(shape)?;
                    program.submit(Step::new(position, &tokens[..shape.tokens])).and_then(|()| program.wait())?;
                }
                let Some(contributors) = self.contributors.get(index) else { break };
                if contributors.contains(&device) {
                    self.board.publish(index, device, shape.tokens)?;
                }
                meeting.meet(index)?;
            }
            Ok(())
        };
        // A guest that is dropped early, as when its thread cannot start, releases the others.
        let guests = Vec::from_iter(self.devices.iter_mut().enumerate().map(|device| (device, meeting.guest())));
        threads::each(guests, |((device, stages), guest)| work(device, stages).map(|()| guest.finish())).map(drop)
    }
}

/// The one value from before `joint` that is read after it, if there is any.
fn residual_at(graph: &Graph, joint: Value) -> Option<Value> {
    let read_later = graph.nodes()[joint.index() + 1..].iter().flat_map(|node| node.op.inputs());
    read_later.into_iter().find(|&value| value < joint && !matches!(graph.node(value).op, Op::Angles { .. }))
}
