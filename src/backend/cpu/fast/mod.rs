//! Runs a graph on the vector kernels, in memory that is kept from step to step.

mod attention;
mod mixture;
mod product;
mod small;
mod spares;

use std::mem;

use self::{mixture::Mixer, product::Products, spares::Spares};
use super::{
    CpuProgram,
    cache::store,
    columns,
    convolution::convolve,
    kernels::{Isa, scan_head},
    ngrams::embed_ngrams,
    positions,
    recurrence::scan,
    reference::{Queries, reroute, route_groups, route_sigmoid},
    workers::Team,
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
            ref op @ (Op::Attention { .. } | Op::Attend(_)) => {
                let attend = op.as_attention().expect("both are attention");
                let sinks = program.vector(attend.form.sinks)?;
                let queries = Queries { q: at(attend.q), sinks: sinks.as_deref(), blocks: attend.blocks.map(at) };
                let cache = store(program, op, batch, values)?;
                attention::attend(cx, &attend, &queries, &cache, &batch.spans, out);
            }
            ref op @ Op::SelectBlocks(select) => {
                attention::select_blocks(cx, &select, at(select.q), &store(program, op, batch, values)?, out);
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
            Op::Multiply { a, b } => {
                team.each_row(out, width, |token, out| multiply(row(a, token), row(b, token), out))
            }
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
            Op::RouteGroups { x, bias, count, normalise, groups, kept_groups } => {
                let bias = program.vector(bias)?;
                team.each_row(out, width, |token, out| {
                    let routes = route_groups(row(x, token), bias.as_deref(), count, normalise, [kept_groups, groups]);
                    out.copy_from_slice(&routes);
                });
            }
            Op::Mixture { x, routes, experts } | Op::AdjustedMixture { x, routes, experts } => {
                mixer.mix(cx, [x, routes].map(at), &program.stacks(experts)?, experts, spares, out);
            }
            Op::Reroute { routes, table } => {
                decode(table, vector)?;
                reroute(at(routes), vector, out);
            }
            Op::Gain { x, gain } => {
                decode(gain, vector)?;
                team.each_row(out, width, |token, out| multiply(row(x, token), vector, out));
            }
            Op::Map { x, function } => {
                team.each_row(out, width, |token, out| small::map(cx, function, row(x, token), out));
            }
            Op::Broadcast { x, each, .. } => {
                team.each_row(out, width, |token, out| columns::broadcast(row(x, token), each, out));
            }
            Op::Reduce { x, each, .. } => {
                team.each_row(out, width, |token, out| columns::reduce(row(x, token), each, out));
            }
            Op::Join { a, b, heads } => {
                team.each_row(out, width, |token, out| columns::join(row(a, token), row(b, token), heads, out));
            }
            Op::MatMulHeads { x, weight, heads } => {
                mixer.multiply_heads(cx, at(x), &program.matrix(weight)?, heads, spares, out);
            }
            Op::Recur(ref op) => scan(program, op, batch, values, out, |heads| {
                team.each(heads.len(), heads.into_iter(), |head| scan_head(cx.isa, head));
            })?,
            Op::EmbedNgrams { tokens, table, ref hash } => {
                let table = program.matrix(table)?;
                // A row may have to come from the disk, so every token is worth a thread.
                let rows = out.chunks_mut(width).enumerate();
                team.each(rows.len(), rows, |(token, out)| embed_ngrams(row(tokens, token), &table, hash, out));
            }
        }
        Ok(())
    }
}

fn add(a: &[f32], b: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b);
}

fn multiply(a: &[f32], b: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a * b);
}
