//! The delta rule and the Mamba scan: one dispatch for all spans of one length.

use super::{Lowering, SpanRun};
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            variants::{Problem, Variant},
        },
    },
    graph::{Recurrence, Rule},
};

impl Lowering<'_> {
    pub(super) fn recurrence(&mut self, recurrence: Recurrence, out: Buffer) -> Result<()> {
        let Recurrence { q, k, v, gate, step, rule, activation, shape, parameters, state } = recurrence;
        let (is_mamba, epsilon) = match rule {
            Rule::Delta { epsilon, .. } => (false, epsilon),
            Rule::Mamba => (true, 0.0),
        };
        // As recurrence.comp binds them.
        let matrices = vec![self.vector(Some(parameters))?.0, self.value(step)?, self.or_step(rule.beta())?];
        let inputs = vec![self.value(q)?, self.value(k)?, self.value(v)?, self.step()?, self.value(gate)?];
        let outputs = vec![out, self.bindings.states[&state].clone()];
        for SpanRun { first_token, tokens, spans } in self.span_runs() {
            let variant = (self.choose)(Problem::Recurrence { shape, is_mamba, tokens });
            let Variant::Scan { workgroup, lanes, rows, depth } = variant else {
                unreachable!("{variant} is no candidate for a recurrence")
            };
            let kernel = self
                .positional(Kernel::new(variant.shader(), workgroup))
                .in_subgroups(self.hardware.subgroup)
                .activating(activation)
                .with(Constant::Operation, is_mamba)
                .with(Constant::Lanes, lanes)
                .with(Constant::Queries, rows)
                .with(Constant::Depth, depth)
                .with(Constant::HeadSize, shape.key_size)
                .with(Constant::ValueSize, shape.value_size)
                .with(Constant::Taps, shape.taps)
                .with(Constant::Interleaved, shape.interleaved);
            let parameters = parameters![tokens, first_token, shape.heads, shape.key_heads, epsilon];
            self.push(Dispatch {
                matrices: matrices.clone(),
                cost: (4 * spans * tokens * shape.heads * shape.floats_a_head()) as f64,
                ..Dispatch::new(kernel, spans * shape.heads, parameters, inputs.clone(), outputs.clone())
            });
        }
        Ok(())
    }
}
