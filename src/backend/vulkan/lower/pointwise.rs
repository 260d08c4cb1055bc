//! Arithmetic on single numbers, and rearrangements of columns.

use super::Lowering;
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, parameters},
            steps::{Arithmetic, Join, Operand, Pointwise},
        },
    },
    graph::{Activation, Function, Value},
};

// As in pointwise.comp.
const COPY: u32 = 0;
const ADD: u32 = 1;
const MULTIPLY: u32 = 2;
const GATE: u32 = 3;
const BIAS: u32 = 4;
const GAIN: u32 = 5;
const SOFT_CAP: u32 = 6;
const SIGNED_ROOT: u32 = 7;

impl Lowering<'_> {
    pub(super) fn pointwise(&mut self, &Pointwise { arithmetic, ref operands, outlet }: &Pointwise) -> Result<()> {
        let width = self.graph.width(outlet.out);
        let count = self.tokens * width;
        let (kernel, groups) = self.per_item("pointwise", count);
        let (operation, kernel, vector) = match arithmetic {
            Arithmetic::Copy => (COPY, kernel, None),
            Arithmetic::Add => (ADD, kernel, None),
            Arithmetic::Multiply => (MULTIPLY, kernel, None),
            Arithmetic::Gate(activation) => (GATE, kernel.activating(activation), None),
            Arithmetic::Bias(bias) => (BIAS, kernel, Some(bias)),
            Arithmetic::Gain(gain) => (GAIN, kernel, Some(gain)),
            // In these two, a number gates itself.
            Arithmetic::Map(Function::Silu) => (GATE, kernel.activating(Activation::Sigmoid), None),
            Arithmetic::Map(Function::ReluSquared) => (GATE, kernel.activating(Activation::Relu), None),
            Arithmetic::Map(Function::SoftCap(_)) => (SOFT_CAP, kernel, None),
            Arithmetic::Map(Function::SignedRoot) => (SIGNED_ROOT, kernel, None),
        };
        let cap = if let Arithmetic::Map(Function::SoftCap(cap)) = arithmetic { cap } else { 0.0 };
        let [a, b] = [operands[0], operands[operands.len() - 1]];
        let (second, format) = if vector.is_some() { self.vector(vector)? } else { (self.value(b.value)?, 0) };
        let is_broadcast = operands.iter().any(|operand| self.graph.width(operand.value) != width);
        let kernel = kernel
            .with(Constant::Operation, operation)
            .with(Constant::VectorFormat, format)
            .with_extras([outlet.residual.is_some(), is_broadcast]);
        let described = |Operand { value, factor, each }| parameters![self.graph.width(value), each, factor];
        let parameters = [parameters![count, width, outlet.scale, cap], described(a), described(b)].concat();
        let inputs = vec![self.value(a.value)?, second, self.or_step(outlet.residual)?];
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![self.value(outlet.out)?]));
        Ok(())
    }

    /// For gates and what they gate that lie in a workspace.
    pub(super) fn gate(&mut self, activation: Activation, inputs: Vec<Buffer>, out: Buffer) {
        let count = out.len() / 4;
        let (kernel, groups) = self.per_item("pointwise", count);
        let kernel = kernel.activating(activation).with(Constant::Operation, GATE);
        let operand = parameters![count, 1u32, 1f32];
        let parameters = [parameters![count, count, 1f32, 0f32], operand.clone(), operand].concat();
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![out]));
    }

    pub(super) fn reduce(&mut self, x: Value, [each, times]: [usize; 2], out: Buffer) -> Result<()> {
        let count = out.len() / 4;
        // Where no terms lie side by side, neighbouring results do.
        let (kernel, groups) =
            if each == 1 { self.per_item("reduce", count) } else { self.per_row("reduce", count, 0) };
        let parameters = parameters![count, count / self.tokens, each, times];
        self.push(Dispatch::new(kernel, groups, parameters, vec![self.value(x)?], vec![out]));
        Ok(())
    }

    pub(super) fn join(&mut self, &Join { a, norm, b, rotation, heads, out }: &Join) -> Result<()> {
        let rows = self.tokens * heads;
        let (gains, format) = self.gains(norm)?;
        let (kernel, groups) = self.per_row("join", rows, self.graph.width(a) / heads);
        let kernel = kernel.with(Constant::VectorFormat, format);
        let kernel = match rotation {
            Some(rotation) => self.rotating(kernel, rotation),
            None => kernel.with(Constant::HeadSize, self.graph.width(b) / heads).with(Constant::Rotated, 0u32),
        };
        let parameters = parameters![rows, heads, norm.map_or(0.0, |norm| norm.epsilon)];
        let inputs = vec![self.value(a)?, gains, self.or_step(rotation.map(|it| it.angles))?, self.value(b)?];
        self.push(Dispatch::new(kernel, groups, parameters, inputs, vec![self.value(out)?]));
        Ok(())
    }
}
