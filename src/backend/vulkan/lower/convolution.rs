//! Convolutions, with their gates.

use super::{Lowering, SpanRun};
use crate::{
    Result,
    backend::vulkan::{
        kernel::{Constant, Dispatch, parameters},
        steps::Convolution,
    },
};

// As in convolve.comp.
const GATE_BEFORE: u32 = 1;
const GATE_AFTER: u32 = 2;

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, convolution: &Convolution) -> Result<()> {
        let &Convolution { x, gate_before, gate_after, taps, state, out } = convolution;
        let width = self.graph.width(x);
        let (vector, format) = self.vector(Some(taps))?;
        let gates = gate_before.map_or(0, |_| GATE_BEFORE) | gate_after.map_or(0, |_| GATE_AFTER);
        let inputs = vec![self.value(x)?, vector, self.or_step(gate_before)?, self.step()?, self.or_step(gate_after)?];
        let outputs = vec![self.value(out)?, self.bindings.states[&state].clone()];
        for SpanRun { first_token, tokens, spans } in self.span_runs() {
            let (kernel, groups) = self.per_item("convolve", spans * tokens * width);
            let kernel = self
                .positional(kernel)
                .with(Constant::Columns, width)
                .with(Constant::Depth, taps.columns / width)
                .with(Constant::VectorFormat, format)
                .with(Constant::Operation, gates);
            let parameters = parameters![tokens, first_token, spans];
            self.push(Dispatch::new(kernel, groups, parameters, inputs.clone(), outputs.clone()));
        }
        Ok(())
    }
}
