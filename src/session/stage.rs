//! A piece of the graph on one device, with the programs compiled for it so far.

use std::sync::Arc;

use crate::{
    Result,
    backend::{Bindings, Program},
    graph::Graph,
    offload::Offload,
};

/// Prompts come in many lengths, so only the most recent programs are kept.
const KEPT_PROGRAMS: usize = 8;

/// What tells one program of a stage from another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Shape {
    pub tokens: usize,
    pub context: usize,
    /// Which of the stage's bindings it uses.
    pub side: usize,
    /// The first row of the stage's input that is read.
    pub first_row: usize,
    /// Selects this many of the largest outputs, in place of all.
    pub top_k: Option<usize>,
    /// Stops before the tail, if the stage has one.
    pub stem_only: bool,
}

/// The rows of a step whose logits may be asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wanted {
    AllRows,
    /// The last layer's feed-forward is computed for that row alone, which becomes the first of the result.
    LastRow,
}

impl Shape {
    /// Decoding has one program for all positions. A prompt's is compiled for about its own depth,
    /// from which the backend judges how long it will run.
    pub fn of_step(position: usize, tokens: usize, context: usize, wanted: Wanted) -> Self {
        let reach = if tokens == 1 { usize::MAX } else { (position + tokens).next_power_of_two().max(1024) };
        Self { tokens, context: reach.min(context), stem_only: wanted == Wanted::LastRow, ..Self::default() }
    }

    /// For a stage without attention, on one row of its inputs.
    pub fn of_row(row: usize, context: usize) -> Self {
        Self { tokens: 1, context, first_row: row, ..Self::default() }
    }
}

pub(super) struct Stage {
    /// The most recently used is last.
    programs: Vec<(Shape, Box<dyn Program>)>,
    device: Arc<Offload>,
    pub graph: Graph,
    /// The graph less its tail, where another stage can compute that.
    pub stem: Option<Graph>,
    sides: Vec<Bindings>,
}

impl Stage {
    pub fn new(device: &Arc<Offload>, graph: Graph, sides: Vec<Bindings>) -> Self {
        Self { device: device.clone(), graph, stem: None, sides, programs: Vec::new() }
    }

    pub fn program(&mut self, shape: Shape) -> Result<&mut dyn Program> {
        let shape = Shape { stem_only: shape.stem_only && self.stem.is_some(), ..shape };
        let entry = match self.programs.iter().position(|(known, _)| *known == shape) {
            Some(index) => self.programs.remove(index),
            None => (shape, self.compile(shape)?),
        };
        // Decoding is recorded once, however many prompts come between.
        if self.programs.len() >= KEPT_PROGRAMS {
            let decodes = |it: &Shape| it.tokens == 1 && it.first_row == 0 && !it.stem_only;
            self.programs.remove(self.programs.iter().position(|(shape, _)| !decodes(shape)).unwrap_or(0));
        }
        self.programs.push(entry);
        let last = self.programs.len() - 1;
        Ok(&mut *self.programs[last].1)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.programs.iter_mut().try_for_each(|(_, program)| program.wait())
    }

    fn compile(&self, shape: Shape) -> Result<Box<dyn Program>> {
        let mut bindings = Bindings { tokens: shape.tokens, context: shape.context, ..self.sides[shape.side].clone() };
        for (input, width) in bindings.inputs.iter_mut().zip(self.graph.input_widths()) {
            *input = input.slice(4 * shape.first_row * width, 4 * shape.tokens * width)?;
        }
        let graph = self.stem.as_ref().filter(|_| shape.stem_only).unwrap_or(&self.graph);
        match shape.top_k {
            Some(count) => self.device.compile(&graph.then_top_k(count), &bindings),
            None => self.device.compile(graph, &bindings),
        }
    }
}
