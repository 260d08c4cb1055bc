//! A piece of the graph on one device, with the programs compiled for it so far.

use std::sync::Arc;

use super::offload::{Offload, OffloadProgram};
use crate::{
    Result,
    backend::{Batch, Bindings, Pending, Span},
    graph::Graph,
    plan::{MOST_CHECKED_ROWS, StateLayout},
};

/// Prompts come in many lengths, so only the most recent programs are kept. Padding a batch up to one of a few
/// sizes would save recordings, but they take milliseconds, and the padding would be computed in every step.
const KEPT_FOR_PROMPTS: usize = 7;
/// Decoding has a program for each number of sequences and of drafted tokens, on each side of a hand-over.
const KEPT_IN_ALL: usize = 64;
/// A program reaches this many positions, times a power of two.
const LEAST_REACH: usize = 1024;

/// What tells one program from another.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Shape {
    pub span_rows: Vec<usize>,
    /// The position after the furthest token.
    pub end: usize,
    /// Which of the bindings it uses.
    pub side: usize,
    /// The first row of the inputs that is read.
    pub first_row: usize,
    /// Selects this many of the largest outputs, in place of all.
    pub top_k: Option<usize>,
    /// Stops before the tail, if there is one.
    pub stem_only: bool,
    /// The device decides this.
    pub misses_on_cpu: bool,
}

impl Shape {
    pub fn of_batch(batch: &Batch) -> Self {
        let span_rows = batch.spans.iter().map(|span| span.rows).collect();
        Self { span_rows, end: batch.spans.iter().map(Span::end).max().unwrap_or(0), ..Self::default() }
    }

    /// For a graph in which positions do not matter, on some rows of its inputs.
    pub fn of_rows(first_row: usize, count: usize) -> Self {
        Self { span_rows: vec![count], first_row, ..Self::default() }
    }

    pub fn tokens(&self) -> usize {
        self.span_rows.iter().sum()
    }

    fn is_decoding(&self) -> bool {
        let is_short =
            self.span_rows.iter().all(|&rows| rows == 1) || self.first_row + self.tokens() <= MOST_CHECKED_ROWS;
        is_short && self.first_row < MOST_CHECKED_ROWS && !self.stem_only
    }
}

pub(super) struct ProgramCache {
    /// The most recently used is last.
    programs: Vec<(Shape, OffloadProgram)>,
    device: Arc<Offload>,
    layout: StateLayout,
    pub graph: Graph,
    is_positional: bool,
    has_mixtures: bool,
    /// The graph less its tail, where other programs can compute that.
    pub stem: Option<Graph>,
    sides: Vec<Bindings>,
}

impl ProgramCache {
    pub fn new(device: Arc<Offload>, layout: StateLayout, graph: Graph, sides: Vec<Bindings>) -> Self {
        let is_positional = graph.is_positional();
        let has_mixtures = graph.mixtures().next().is_some();
        Self { programs: Vec::new(), device, layout, is_positional, has_mixtures, graph, stem: None, sides }
    }

    pub fn program(&mut self, shape: Shape) -> Result<&mut OffloadProgram> {
        let shape = self.generalised(shape);
        let entry = match self.programs.iter().position(|(known, _)| *known == shape) {
            Some(index) => self.programs.remove(index),
            None => {
                let program = self.compile(&shape)?;
                (shape, program)
            }
        };
        // Decoding is recorded once, however many prompts come between.
        let for_prompts = Vec::from_iter((0..self.programs.len()).filter(|&it| !self.programs[it].0.is_decoding()));
        if !entry.0.is_decoding() && for_prompts.len() >= KEPT_FOR_PROMPTS * self.sides.len() {
            self.programs.remove(for_prompts[0]);
        } else if self.programs.len() >= KEPT_IN_ALL {
            self.programs.remove(0);
        }
        self.programs.push(entry);
        let last = self.programs.len() - 1;
        Ok(&mut self.programs[last].1)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.programs.iter_mut().try_for_each(|(_, program)| program.wait())
    }

    /// The shape of the one program that serves this shape, and others like it.
    fn generalised(&self, mut shape: Shape) -> Shape {
        let context = self.layout.sizes.context;
        // From a program's reach, the backend judges how long it will run, and how many pages it is told of.
        // One token with a cache in one piece needs neither.
        let serves_all = !self.is_positional || (shape.tokens() == 1 && !self.layout.is_paged);
        shape.end = if serves_all { context } else { shape.end.next_power_of_two().max(LEAST_REACH).min(context) };
        shape.stem_only &= self.stem.is_some();
        shape.misses_on_cpu = self.has_mixtures && self.device.misses_on_cpu();
        if !self.is_positional {
            shape.span_rows = vec![shape.tokens()];
        }
        shape
    }

    fn compile(&self, shape: &Shape) -> Result<OffloadProgram> {
        let tokens = shape.tokens();
        let mut bindings = Bindings { tokens, context: shape.end, ..self.sides[shape.side].clone() };
        for (input, width) in bindings.inputs.iter_mut().zip(self.graph.input_widths()) {
            *input = input.slice(4 * shape.first_row * width, 4 * tokens * width)?;
        }
        let graph = self.stem.as_ref().filter(|_| shape.stem_only).unwrap_or(&self.graph);
        let selecting = shape.top_k.map(|count| graph.then_top_k(count));
        self.device.compile(selecting.as_ref().unwrap_or(graph), &bindings, &shape.span_rows, shape.misses_on_cpu)
    }
}
