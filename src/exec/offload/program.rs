//! The segments of a cut graph, run as one program.

use std::sync::Arc;

use super::{Offload, State, WeightAccess, experts::Routed, segment_compiler};
use crate::{
    Result,
    backend::{Batch, BatchProgram, Bindings, Pending, Program, Step, Transfer},
    graph::{Graph, Value, WeightUse},
};

pub(super) enum Task {
    /// On the device, after its uploads.
    Device(Box<dyn BatchProgram>, Vec<Transfer>),
    Cpu(Box<dyn Program>),
    Routed(Box<Routed>),
}

impl Task {
    fn uploads(&self) -> &[Transfer] {
        if let Self::Device(_, uploads) = self { uploads } else { &[] }
    }

    fn wait(&mut self) -> Result<()> {
        match self {
            Self::Device(program, _) => program.wait(),
            Self::Cpu(program) => program.wait(),
            Self::Routed(routed) => routed.wait(),
        }
    }
}

/// Its `submit` returns when the step is done, since the host takes part throughout.
pub(super) struct OffloadProgram {
    tasks: Vec<Task>,
    /// Bytes of weights in host memory that the device reads in place in one step.
    read_in_place: usize,
    offload: Arc<Offload>,
}

impl OffloadProgram {
    pub fn compile(
        offload: &Arc<Offload>,
        graph: &Graph,
        bindings: &Bindings,
        span_rows: &[usize],
        accesses: &[WeightAccess],
    ) -> Result<Self> {
        let tasks = segment_compiler::tasks(offload, graph, bindings, span_rows, accesses)?;
        let is_read_in_place = |value: &Value| {
            let is_hosted = graph.factors(*value).iter().any(|weight| offload.hosted.contains(&weight.id));
            is_hosted && accesses[value.index()] == WeightAccess::Direct
        };
        let read = graph.values().filter(is_read_in_place).map(|value| match graph.describe(value).weights {
            WeightUse::Experts { routes, experts, .. } => {
                let picks = bindings.tokens * graph.picks(routes);
                picks.min(experts.total) * experts.bytes_each() * experts.count / experts.total
            }
            WeightUse::Matrix(weight) => weight.bytes(),
            WeightUse::Vectors | WeightUse::Table | WeightUse::FileTable => 0,
        });
        Ok(Self { tasks, read_in_place: read.sum(), offload: offload.clone() })
    }

    fn run(&mut self, batch: &Batch, state: &mut State) -> Result<()> {
        state.traffic.uploaded_bytes += self.read_in_place;
        let mut waited = 0;
        let mut sent = None;
        for index in 0..self.tasks.len() {
            let (earlier, rest) = self.tasks.split_at_mut(index);
            let Some((task, later)) = rest.split_first_mut() else { break };
            let mut wait_for_earlier =
                || earlier[std::mem::replace(&mut waited, index)..].iter_mut().try_for_each(Task::wait);
            match task {
                Task::Device(program, uploads) => {
                    if !uploads.is_empty() {
                        if sent != Some(index) {
                            wait_for_earlier().and_then(|()| state.uploader.send(uploads))?;
                        }
                        state.uploader.finish()?;
                    }
                    program.submit(batch)?;
                    // The next weights cross the bus meanwhile, into the stream that this task does not use.
                    if let Some(next) = later.first().map(Task::uploads).filter(|next| !next.is_empty()) {
                        wait_for_earlier().and_then(|()| state.uploader.send(next))?;
                        sent = Some(index + 1);
                    }
                }
                Task::Cpu(program) => {
                    wait_for_earlier()?;
                    // Nothing that depends on a position has weights in host memory.
                    program.submit(Step::new(0, &batch.tokens))?;
                    program.wait()?;
                }
                Task::Routed(routed) => {
                    wait_for_earlier().and_then(|()| state.uploader.finish())?;
                    routed.run(state)?;
                }
            }
        }
        Ok(())
    }
}

impl Pending for OffloadProgram {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl BatchProgram for OffloadProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let offload = self.offload.clone();
        let state = &mut *offload.state.lock();
        let ran = self.run(batch, state);
        // Other programs use the same streams and segment buffers, so nothing may be left running, even after an error.
        let outcome = self.tasks.iter_mut().map(Task::wait).fold(ran, Result::and).and(state.uploader.finish());
        // A copy into a cache may be what failed.
        outcome.inspect_err(|_| state.caches.values_mut().for_each(|cache| cache.clear()))
    }
}
