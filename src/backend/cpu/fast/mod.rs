//! Runs a graph on the vector kernels, in memory that is kept from step to step.

mod attention;
mod mixture;
mod product;
mod small;
mod spares;

use std::mem;

use self::{mixture::Mixer, product::Products, spares::Spares};
use super::{
    CpuProgram, cache::store, convolution::convolve, kernels::Isa, positions, reference::route_sigmoid, workers::Team,
};
use crate::{
    Result,
    backend::{Batch, Bindings},
    graph::{Op, Value, Weight},
};

/// What computes a step.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub team: Team,
    pub isa: Isa,
}

/// The memory of one step. It grows to the largest step that it has served.
#[derive(Default)]
pub(super) struct Workspace {
    /// By index. Those that are not needed now are empty.
    values: Vec<Vec<f32>>,
    spares: Spares,
    /// A norm's gains, or the like.
    vector: Vec<f32>,
    products: Products,
    /// The value in `products`, and whether it is there for unquantised weights.
    multiplied: Option<(Value, bool)>,
    mixer: Mixer,
}

impl Workspace {
    pub fn run(&mut self, cx: Context, program: &CpuProgram, batch: &Batch) -> Result<()> {
        let CpuProgram { graph, bindings, expiring, .. } = program;
        self.values.drain(..).for_each(|buffer| self.spares.give(buffer));
        self.multiplied = None;
        self.products.arrange([(0, bindings.tokens)]);
        for value in graph.values() {
            let mut out = self.spares.take(bindings.tokens * graph.width(value));
            self.evaluate(cx, program, batch, value, &mut out)?;
            self.values.push(out);
            for done in &expiring[value.index()] {
                self.spares.give(mem::take(&mut self.values[done.index()]));
            }
        }
        program.write_outputs(&self.values)
    }

    fn evaluate(
        &mut self,
        cx: Context,
        program: &CpuProgram,
        batch: &Batch,
        value: Value,
        out: &mut [f32],
    ) -> Result<()> {
        let Self { values, spares, vector, products, multiplied, mixer } = self;
        let CpuProgram { graph, bindings: Bindings { states, inputs, .. }, .. } = program;
        let (team, width) = (cx.team, graph.width(value));
        let at = |value: Value| values[value.index()].as_slice();
        let row = |value: Value, token: usize| &at(value)[token * graph.width(value)..][..graph.width(value)];
        let decode = |weight: Weight, vector: &mut Vec<f32>| {
            vector.resize(weight.columns, 0.0);
            program.matrix(weight).map(|matrix| matrix.decode(0, vector))
        };
        match graph.node(value).op {
            Op::Input { slot } => {
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(out);
                bytes.copy_from_slice(&inputs[slot].host()?.slice(0, bytes.len())?.read()?);
            }
            Op::Embed { table, first, .. } => {
                let matrix = program.matrix(table)?;
                team.each_row(out, width, |token, out| match (batch.tokens[token] as usize).checked_sub(first) {
                    Some(row) if row < table.rows => matrix.decode(row, out),
                    _ => out.fill(0.0),
                });
            }
            Op::RmsNorm { x, norm } => {
                decode(norm.gain, vector)?;
                let size = vector.len();
                team.each_row(out, size, |run, out| small::rms_norm(&at(x)[run * size..][..size], vector, norm, out));
            }
            Op::MatMul { x, weight } => {
                let wanted = (x, weight.dtype.is_float());
                if multiplied.replace(wanted) != Some(wanted) {
                    products.fill(cx, weight, |token| row(x, token));
                }
                products.multiply(cx, &program.matrix(weight)?, width, out);
            }
            Op::Bias { x, bias } => {
                decode(bias, vector)?;
                team.each_row(out, width, |token, out| add(row(x, token), vector, out));
            }
            Op::Scale { x, factor } => team.each_row(out, width, |token, out| {
                out.iter_mut().zip(row(x, token)).for_each(|(out, x)| *out = x * factor);
            }),
            Op::Angles { ref frequencies, divisors, magnitude } => {
                vector.clear();
                vector.resize(frequencies.len(), 1.0);
                divisors.map_or(Ok(()), |divisors| decode(divisors, vector))?;
                let positions = Vec::from_iter(positions(batch));
                team.each_row(out, width, |token, out| {
                    small::angles(positions[token], frequencies, vector, magnitude, out)
                });
            }
            Op::Rope { x, angles, head_size, pairing } => team.each_row(out, width, |token, out| {
                for (head, out) in row(x, token).chunks(head_size).zip(out.chunks_mut(head_size)) {
                    small::rope(head, row(angles, token), pairing, out);
                }
            }),
            Op::Attention { q, k, v, heads, cache } => {
                attention::attend(cx, at(q), heads, &store(program, cache, heads, batch, [at(k), at(v)])?, out);
            }
            Op::Gated { gate, up, activation } => team.each_row(out, width, |token, out| {
                out.copy_from_slice(row(up, token));
                small::gate(cx, activation, row(gate, token), out);
            }),
            Op::Add { a, b } => team.each_row(out, width, |token, out| add(row(a, token), row(b, token), out)),
            Op::TopK { x, .. } => team.each_row(out, width, |token, out| small::top_k(row(x, token), out)),
            Op::Route { x, normalise, .. } => {
                team.each_row(out, width, |token, out| small::route(row(x, token), normalise, out));
            }
            Op::Multiply { a, b } => team.each_row(out, width, |token, out| {
                out.iter_mut().zip(row(a, token)).zip(row(b, token)).for_each(|((out, a), b)| *out = a * b);
            }),
            Op::Convolve { x, taps, state } => {
                decode(taps, vector)?;
                convolve(at(x), width, vector, &states[&state], batch, out)?;
            }
            Op::RouteSigmoid { x, bias, count, normalise } => {
                decode(bias, vector)?;
                team.each_row(out, width, |token, out| {
                    out.copy_from_slice(&route_sigmoid(row(x, token), vector, count, normalise));
                });
            }
            Op::Mixture { x, routes, experts } => {
                let stacks =
                    [program.matrix(experts.gate)?, program.matrix(experts.up)?, program.matrix(experts.down)?];
                mixer.mix(cx, [x, routes].map(at), &stacks, experts, spares, out);
            }
        }
        Ok(())
    }
}

fn add(a: &[f32], b: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b);
}
