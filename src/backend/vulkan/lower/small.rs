//! The nodes that run on their own.

use super::{
    Lowering,
    pieces::{binding_offset, row_alignment},
    router::UNGROUPED,
};
use crate::{
    Result,
    backend::{
        Buffer, Shard, Transfer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            schedule::Command,
            steps::{Outlet, Rotation, Router},
        },
    },
    graph::{Norm, Op, Pairing, Value, Weight},
};

impl Lowering<'_> {
    pub(super) fn node(&mut self, value: Value) -> Result<()> {
        let (tokens, width, out) = (self.tokens, self.graph.width(value), self.value(value)?);
        match self.graph.node(value).op {
            Op::Input { .. } if self.in_place.contains_key(&value) => {}
            Op::Input { slot } => {
                let input = self.bindings.inputs[slot].slice(0, out.len())?;
                self.commands.push(Command::Copy(Transfer::new(input, &out)?));
            }
            Op::Embed { table, first, .. } => self.embed(table, first, &out)?,
            Op::TopK { x, count } => self.top_k(x, count, out)?,
            Op::Angles { divisors, magnitude, .. } => {
                let (table, (divisors, format)) = (self.scratch(&self.layout.tables[&value])?, self.vector(divisors)?);
                let (kernel, groups) = self.per_item("angles", tokens * width / 2);
                let (kernel, inputs) =
                    (self.positional(kernel).with(Constant::VectorFormat, format), vec![table, divisors, self.step()?]);
                self.push(Dispatch::new(kernel, groups, parameters![tokens, width / 2, magnitude], inputs, vec![out]));
            }
            Op::Rope { x, angles, head_size, pairing } => {
                let (kernel, groups) = self.per_item("rope", tokens * width / 2);
                let kernel = self.rotating(kernel, Rotation { angles, head_size, pairing });
                let inputs = vec![self.value(x)?, self.value(x)?, self.value(angles)?];
                self.push(Dispatch::new(kernel, groups, parameters![tokens, width], inputs, vec![out]));
            }
            Op::Route { x, normalise, .. } => self.route(Router { logits: x, normalise }, None, UNGROUPED, out)?,
            Op::RouteSigmoid { x, bias, normalise, .. } => {
                self.route(Router { logits: x, normalise }, Some(bias), UNGROUPED, out)?
            }
            Op::RouteGroups { x, bias, normalise, groups, kept_groups, .. } => {
                self.route(Router { logits: x, normalise }, bias, [kept_groups, groups], out)?
            }
            Op::Reroute { routes, table } => self.reroute(routes, table, out)?,
            Op::Reduce { x, each, times } => self.reduce(x, [each, times], out)?,
            Op::MatMulHeads { x, weight, heads } => self.product_by_head(x, weight, heads, out)?,
            Op::SelectBlocks(select) => self.select_blocks(select, out)?,
            Op::Recur(recurrence) => self.recurrence(recurrence, out)?,
            // Compiling refuses it. Only a survey of a whole model's kernels gets here.
            Op::EmbedNgrams { .. } => {}
            Op::Convolve { .. }
            | Op::RmsNorm { .. }
            | Op::MatMul { .. }
            | Op::Attention { .. }
            | Op::Attend(_)
            | Op::Mixture { .. }
            | Op::AdjustedMixture { .. }
            | Op::Add { .. }
            | Op::Multiply { .. }
            | Op::Gated { .. }
            | Op::Scale { .. }
            | Op::Bias { .. }
            | Op::Gain { .. }
            | Op::Map { .. }
            | Op::Broadcast { .. }
            | Op::Join { .. } => unreachable!("fusion gives these steps of their own"),
        }
        Ok(())
    }

    pub(super) fn norm(&mut self, x: Value, norm: Norm, outlet: Outlet, last_gain: Option<Weight>) -> Result<()> {
        let runs_a_row = self.graph.width(x) / norm.gain.columns;
        let runs = self.tokens * runs_a_row;
        let (gains, format) = self.gains(Some(norm))?;
        let (kernel, groups) = self.per_row("rms_norm", runs, norm.gain.columns);
        let kernel = kernel
            .with(Constant::VectorFormat, format)
            .with(Constant::Operation, outlet.residual.is_some())
            .with_extras([last_gain.is_some()]);
        let parameters = parameters![runs, norm.epsilon, outlet.scale, runs_a_row];
        let inputs = vec![self.value(x)?, gains, self.or_step(outlet.residual)?, self.vector(last_gain)?.0];
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![self.value(outlet.out)?]));
        Ok(())
    }

    pub(super) fn rotating(&self, kernel: Kernel, rotation: Rotation) -> Kernel {
        let pairs_halves = match rotation.pairing {
            Pairing::Adjacent => false,
            Pairing::Halves => true,
        };
        kernel
            .with(Constant::HeadSize, rotation.head_size)
            .with(Constant::Rotated, self.graph.width(rotation.angles))
            .with(Constant::Halves, pairs_halves)
    }

    fn embed(&mut self, table: Weight, first: usize, out: &Buffer) -> Result<()> {
        for Shard { rows, buffer } in &self.bindings.weights[&table.id] {
            let (kernel, groups) = self.per_item("embed", self.tokens * table.columns.div_ceil(32));
            let kernel = self
                .reading(kernel, table.dtype)
                .with(Constant::Columns, table.columns)
                .with(Constant::Alignment, row_alignment(table, [buffer]));
            let parameters =
                parameters![self.tokens, binding_offset(buffer), first + rows.start, rows.len(), rows.start == 0];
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
        let (mut from, mut candidates) = (self.value(x)?, self.graph.width(x));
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
