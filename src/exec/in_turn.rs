//! Runs a batch on a backend that knows only one sequence with a cache in one piece.
//!
//! Each sequence's pages and slot are copied into such a cache, and what the step changed is copied back. That
//! moves about twice what attention reads, and reads the weights once for each sequence.

use std::sync::Arc;

use super::states::{States, copy_and_wait};
use crate::{
    Result,
    backend::{Backend, Batch, BatchProgram, Bindings, Buffer, Pending, Program, Span, Step},
    cache::Unit,
    graph::Graph,
};

pub(super) struct InTurn {
    backend: Arc<dyn Backend>,
    /// One for each span.
    programs: Vec<Box<dyn Program>>,
    /// The numbers of the graph's states.
    numbers: Vec<usize>,
    pools: Arc<States>,
    staging: Arc<States>,
}

impl InTurn {
    pub fn compile(
        backend: &Arc<dyn Backend>,
        graph: &Graph,
        bindings: &Bindings,
        span_rows: &[usize],
        pools: &Arc<States>,
        staging: &Arc<States>,
    ) -> Result<Self> {
        let whole = staging.bind_one_sequence(graph, bindings);
        let mut programs = Vec::new();
        let mut first_row = 0;
        for &tokens in span_rows {
            let own_rows = |(buffer, width): (&Buffer, usize)| buffer.slice(4 * first_row * width, 4 * tokens * width);
            let output_widths = graph.outputs().iter().map(|&value| graph.width(value));
            let inputs = whole.inputs.iter().zip(graph.input_widths()).map(own_rows).collect::<Result<_>>()?;
            let outputs = whole.outputs.iter().zip(output_widths).map(own_rows).collect::<Result<_>>()?;
            programs.push(backend.compile(graph, &Bindings { tokens, inputs, outputs, ..whole.clone() })?);
            first_row += tokens;
        }
        let numbers = graph.states().map(|(number, _)| number).collect();
        Ok(Self { backend: backend.clone(), programs, numbers, pools: pools.clone(), staging: staging.clone() })
    }

    /// The span's slot, and these of its pages, each in the pool and in the staging cache.
    fn ranges(&self, span: &Span, pages: std::ops::Range<usize>) -> Result<Vec<(Buffer, Buffer)>> {
        let pages = pages.map(|index| (Unit::Page(span.pages[index]), Unit::Page(index as u32)));
        let mut pairs = Vec::new();
        for (pooled, staged) in pages.chain([(Unit::Slot(span.slot), Unit::Slot(0))]) {
            let pooled = self.pools.ranges(self.numbers.iter().copied(), pooled)?;
            pairs.extend(pooled.into_iter().zip(self.staging.ranges(self.numbers.iter().copied(), staged)?));
        }
        Ok(pairs)
    }
}

impl Pending for InTurn {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl BatchProgram for InTurn {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let page_rows = self.pools.layout.page_rows();
        let mut first_row = 0;
        for (index, span) in batch.spans.iter().enumerate() {
            copy_and_wait(&*self.backend, self.ranges(span, 0..span.position.div_ceil(page_rows))?)?;
            let program = &mut self.programs[index];
            program.submit(Step::new(span.position, &batch.tokens[first_row..][..span.rows]))?;
            program.wait()?;
            let changed = self.ranges(span, span.position / page_rows..span.end().div_ceil(page_rows))?;
            copy_and_wait(&*self.backend, changed.into_iter().map(|(pooled, staged)| (staged, pooled)))?;
            first_row += span.rows;
        }
        Ok(())
    }
}
