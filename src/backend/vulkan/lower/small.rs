//! The nodes that run on their own.

use super::{Lowering, binding_offset, row_alignment};
use crate::{
    Result,
    backend::{
        Buffer, Shard, Transfer,
        vulkan::{
            fuse::Rotation,
            kernel::{Constant, Dispatch, Kernel, parameters},
            schedule::Command,
        },
    },
    graph::{Op, Pairing, Value, Weight},
};

impl Lowering<'_> {
    pub(super) fn node(&mut self, value: Value) -> Result<()> {
        let (tokens, width, out) = (self.tokens, self.width(value), self.value(value)?);
        let ((kernel, groups), parameters, inputs) = match self.graph.node(value).op {
            Op::Input => return self.input(&out),
            Op::Embed { table } => return self.embed(table, &out),
            Op::TopK { x, count } => return self.top_k(x, count, out),
            Op::RmsNorm { x, gain, epsilon } => {
                let (runs, (gains, format)) = (tokens * width / gain.columns, self.vector(Some(gain))?);
                let (kernel, groups) = self.per_row("rms_norm", runs, gain.columns);
                (
                    (kernel.with(Constant::VectorFormat, format), groups),
                    parameters![runs, epsilon],
                    vec![self.value(x)?, gains],
                )
            }
            Op::Angles { divisors, .. } => {
                let (table, (divisors, format)) = (self.scratch(&self.layout.tables[&value])?, self.vector(divisors)?);
                let (kernel, groups) = self.per_item("angles", tokens * width / 2);
                let inputs = vec![table, divisors, self.step()?];
                ((kernel.with(Constant::VectorFormat, format), groups), parameters![tokens, width / 2], inputs)
            }
            Op::Rope { x, angles, head_size, pairing } => {
                let (kernel, groups) = self.per_item("rope", tokens * width / 2);
                let kernel = self.rotating(kernel, Rotation { angles, head_size, pairing });
                (
                    (kernel, groups),
                    parameters![tokens, width],
                    vec![self.value(x)?, self.value(x)?, self.value(angles)?],
                )
            }
            ref op @ (Op::Add { a, b } | Op::Gated { gate: a, up: b }) => {
                let (kernel, groups) = self.per_item("pointwise", tokens * width);
                let kernel = kernel.with(Constant::Operation, matches!(op, Op::Gated { .. }));
                ((kernel, groups), parameters![tokens * width], vec![self.value(a)?, self.value(b)?])
            }
            Op::MatMul { .. } | Op::Attention { .. } => unreachable!("fusion gives these steps of their own"),
        };
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![out]));
        Ok(())
    }

    pub(super) fn rotating(&self, kernel: Kernel, rotation: Rotation) -> Kernel {
        kernel
            .with(Constant::HeadSize, rotation.head_size)
            .with(Constant::Rotated, self.width(rotation.angles))
            .with(Constant::Halves, rotation.pairing == Pairing::Halves)
    }

    fn input(&mut self, out: &Buffer) -> Result<()> {
        if let Some(input) = &self.bindings.input {
            self.commands.push(Command::Copy(Transfer::new(input.slice(0, out.len())?, out)?));
        }
        Ok(())
    }

    fn embed(&mut self, table: Weight, out: &Buffer) -> Result<()> {
        for Shard { rows, buffer } in &self.bindings.weights[&table.id] {
            let (kernel, groups) = self.per_item("embed", self.tokens * table.columns.div_ceil(32));
            let kernel = kernel
                .reading(table.dtype)
                .with(Constant::Columns, table.columns)
                .with(Constant::Alignment, row_alignment(table, [buffer]));
            let parameters = parameters![self.tokens, binding_offset(buffer), rows.start, rows.len()];
            let dispatch = Dispatch::new(kernel, groups, parameters, vec![self.step()?], vec![out.clone()]);
            self.push(Dispatch { matrices: vec![buffer.clone()], ..dispatch });
        }
        Ok(())
    }

    /// Rounds of a tournament, which write to the two halves of the workspace in turn.
    fn top_k(&mut self, x: Value, best: usize, out: Buffer) -> Result<()> {
        let workgroup = self.hardware.workgroup(64) as usize;
        let block = (4 * best).next_multiple_of(workgroup);
        let survivors = |candidates: usize| candidates / block * best + best.min(candidates % block);
        let (mut from, mut candidates) = (self.value(x)?, self.width(x));
        let half = 8 * self.tokens * survivors(candidates);
        let halves = self.divide(&self.layout.partials, half, half)?;
        for round in 0.. {
            let last = candidates <= block;
            let to = if last { out.clone() } else { halves[round % 2].clone() };
            let kernel = Kernel::new(if best == 1 { "top_1" } else { "top_k" }, workgroup as u32);
            let kernel = kernel.with(Constant::Operation, round > 0);
            let parameters = parameters![self.tokens, candidates, block, best, survivors(candidates)];
            let groups = match best {
                1 => (self.tokens * survivors(candidates)).div_ceil(workgroup),
                _ => self.tokens * candidates.div_ceil(workgroup),
            };
            self.push(Dispatch::new(kernel, groups, parameters, vec![from], vec![to.clone()]));
            if last {
                break;
            }
            (from, candidates) = (to, survivors(candidates));
        }
        Ok(())
    }
}
