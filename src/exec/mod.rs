//! Runs batches across the devices. An executor has the caches, the scratch and the programs, and knows nothing
//! of whose tokens it computes.

mod compiler;
mod device;
mod head;
mod host_store;
mod in_turn;
mod layer_split;
mod offload;
mod pipeline;
mod programs;
mod rendezvous;
mod states;
mod tensor_split;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

pub(crate) use offload::FEW_USES;
pub use offload::Traffic;

use self::{device::DeviceState, head::Head, layer_split::LayerSplit, offload::Offload, tensor_split::TensorSplit};
use crate::{
    Result,
    backend::{Batch, Span, cpu::CpuBackend},
    cache::Move,
    graph::State,
    load::Weights,
    network::Network,
    plan::{Placement, StateLayout},
    threads::Crew,
    tune::HostChoice,
};

/// What all executors of a model share.
pub(crate) struct LoadedModel {
    pub network: Arc<Network>,
    pub placement: Placement,
    /// For each device, like the next two.
    pub weights: Vec<Weights>,
    /// Whether it imports host memory.
    pub imports: Vec<bool>,
    pub host_choices: Vec<HostChoice>,
    pub cpu: Arc<CpuBackend>,
}

/// One batch's way through all layers.
///
/// Every device takes passes in the order of their submission. So a later pass may read the pages that an earlier
/// one writes, or write those that it reads, even while both are in flight.
pub(crate) struct Pass {
    /// Carried out before the batch.
    pub moves: Vec<Move>,
    pub batch: Batch,
    pub wanted: Wanted,
    /// For a network with an input of its own, a row for each token.
    pub input: Vec<f32>,
}

impl Pass {
    pub fn new(moves: Vec<Move>, batch: Batch, wanted: Wanted) -> Self {
        Self { moves, batch, wanted, input: Vec::new() }
    }
}

/// The rows of a pass whose logits may be asked for. The last block is left out for the others, where it can be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wanted {
    AllRows,
    LastRow,
    NoRow,
}

/// The embedding and the layers, on the devices.
trait Split: Send {
    /// How many passes may be in flight.
    fn depth(&self) -> usize;

    /// How many tokens of a prompt of this length go into one pass.
    fn step_size(&self, tokens: usize) -> usize;

    /// Whether the last block can be left out.
    fn has_tail(&self) -> bool;

    fn warm_up(&mut self, pass: &Pass) -> Result<()>;

    fn submit(&mut self, pass: Pass) -> Result<()>;

    /// Takes the oldest pass to its end, and returns the row that has its last token's result. The device with
    /// the head may still be at work.
    fn finish(&mut self) -> Result<usize>;

    /// Waits for all finished passes.
    fn wait(&mut self) -> Result<()>;

    /// Drops the passes in flight, which leave their pages and slots in no known state.
    fn abandon(&mut self);
}

pub(crate) struct Executor {
    pub layout: StateLayout,
    pub vocabulary: usize,
    /// What a page, and a slot, take on all devices together.
    pub page_bytes: usize,
    pub slot_bytes: usize,
    /// How many devices take a pass in turn.
    pub stages: usize,
    /// Columns of the network's input, if it has one.
    pub input_width: Option<usize>,
    states: BTreeSet<State>,
    split: Box<dyn Split>,
    head: Head,
    offloads: Vec<Arc<Offload>>,
}

impl Executor {
    pub fn new(model: &LoadedModel, layout: StateLayout) -> Result<Self> {
        let _span = tracing::info_span!("start session").entered();
        let LoadedModel { network, placement, imports, .. } = model;
        let devices = (0..placement.devices.len()).map(|index| DeviceState::new(model, index, layout));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        let at_once = if placement.is_tensor_split { devices.len() } else { 1 };
        let crew = Arc::new(Crew::new("device", at_once)?);
        let split: Box<dyn Split> = match placement.is_tensor_split {
            true => Box::new(TensorSplit::new(network, &devices, imports, layout, crew.clone())?),
            false => Box::new(LayerSplit::new(&devices, imports, layout)?),
        };
        Ok(Self {
            layout,
            vocabulary: network.vocabulary(),
            page_bytes: devices.iter().map(|device| device.states.page_bytes()).sum(),
            slot_bytes: devices.iter().map(|device| device.states.slot_bytes()).sum(),
            stages: devices.len() / at_once,
            input_width: network.graph.input_widths().next(),
            states: network.graph.states().map(|(_, state)| state).collect(),
            split,
            head: Head::new(&devices, layout.sizes, crew)?,
            offloads: devices.into_iter().map(|device| device.offload).collect(),
        })
    }

    /// Compiles what a prompt of this length needs, and what decoding does.
    pub fn warm_up(&mut self, prompt: usize) -> Result<()> {
        let _span = tracing::info_span!("warm up").entered();
        for rows in [self.step_size(prompt).min(prompt.max(1)), 1] {
            let batch = Batch { tokens: vec![0; rows], spans: vec![Span { rows, ..Span::default() }] };
            let pass = self.simplified(Pass::new(Vec::new(), batch, Wanted::LastRow));
            self.split.warm_up(&pass)?;
        }
        self.head.warm_up()
    }

    /// Whether one sequence's states still hold what a pass at `position` looks back on, after positions up to
    /// `written` have gone through them.
    pub fn can_resume(&self, position: usize, written: usize) -> bool {
        self.states.iter().all(|&state| self.layout.can_resume(state, position, written))
    }

    /// Whether a rejected draft leaves a trace that only a checkpoint undoes.
    pub fn is_recurrent(&self) -> bool {
        self.states.iter().any(|state| matches!(state, State::Recurrent { .. }))
    }

    /// Whether a step of many tokens would stream weights.
    pub fn streams(&self) -> bool {
        self.offloads.iter().any(|offload| offload.streams())
    }

    pub fn depth(&self) -> usize {
        self.split.depth()
    }

    pub fn step_size(&self, tokens: usize) -> usize {
        self.split.step_size(tokens)
    }

    /// There must be fewer passes in flight than its depth.
    pub fn submit(&mut self, pass: Pass) -> Result<()> {
        self.split.submit(self.simplified(pass))
    }

    /// See [`Split::finish`].
    pub fn finish(&mut self) -> Result<usize> {
        self.split.finish()
    }

    pub fn wait(&mut self) -> Result<()> {
        self.offloads.iter().try_for_each(|offload| offload.refill())?;
        self.split.wait()
    }

    pub fn abandon(&mut self) {
        self.split.abandon();
    }

    /// See [`Head::collect`]. The rows are of the pass that was finished last.
    pub fn logits(&mut self, rows: Range<usize>, top_k: Option<usize>, out: &mut Vec<f32>) -> Result<()> {
        let _span = tracing::debug_span!("head").entered();
        self.head.start(&rows, top_k)?;
        self.wait()?;
        self.head.collect(&rows, top_k, out)
    }

    /// See [`Head::hidden_states`]. The rows are of the pass that was finished last.
    pub fn hidden_states(&mut self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.wait()?;
        self.head.hidden_states(rows)
    }

    pub fn traffic(&self) -> Traffic {
        let mut total = Traffic::default();
        self.offloads.iter().for_each(|offload| total += offload.traffic());
        total
    }

    /// A single token takes the program for decoding, whatever is wanted of it.
    fn simplified(&self, pass: Pass) -> Pass {
        let can_save = self.split.has_tail() && pass.batch.tokens.len() > 1;
        Pass { wanted: if can_save { pass.wanted } else { Wanted::AllRows }, ..pass }
    }
}
