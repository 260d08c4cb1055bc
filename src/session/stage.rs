//! A piece of the graph on one device, with the programs compiled for it so far.

use std::sync::Arc;

use crate::{
    Result,
    backend::{Backend, Bindings, Program},
    graph::Graph,
};

/// Prompts come in many lengths, so only the most recent programs are kept.
const KEPT_PROGRAMS: usize = 8;

/// What tells one program of a stage from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shape {
    pub tokens: usize,
    pub context: usize,
    /// The first row of the stage's input that is read.
    pub first_row: usize,
    /// Selects this many of the largest outputs, in place of all.
    pub top_k: Option<usize>,
}

pub(super) struct Stage {
    backend: Arc<dyn Backend>,
    graph: Graph,
    bindings: Bindings,
    /// The most recently used is last.
    programs: Vec<(Shape, Box<dyn Program>)>,
}

impl Stage {
    pub fn new(backend: Arc<dyn Backend>, graph: Graph, bindings: Bindings) -> Self {
        Self { backend, graph, bindings, programs: Vec::new() }
    }

    pub fn program(&mut self, shape: Shape) -> Result<&mut dyn Program> {
        let entry = match self.programs.iter().position(|(known, _)| *known == shape) {
            Some(index) => self.programs.remove(index),
            None => (shape, self.compile(shape)?),
        };
        // Decoding is recorded once, however many prompts come between.
        if self.programs.len() >= KEPT_PROGRAMS {
            let decodes = |it: &Shape| it.tokens == 1 && it.first_row == 0;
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
        let skipped = 4 * shape.first_row * self.graph.input_widths().sum::<usize>();
        let inputs = self
            .bindings
            .inputs
            .iter()
            .map(|input| input.slice(skipped, input.len() - skipped))
            .collect::<Result<_>>()?;
        let bindings = Bindings { tokens: shape.tokens, context: shape.context, inputs, ..self.bindings.clone() };
        match shape.top_k {
            Some(count) => self.backend.compile(&self.graph.then_top_k(count), &bindings),
            None => self.backend.compile(&self.graph, &bindings),
        }
    }
}
