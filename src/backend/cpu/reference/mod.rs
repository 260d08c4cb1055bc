//! Runs a graph by the definitions of its operations, in `f32`, with no thought for speed.

mod attention;
mod ops;

pub(super) use ops::{dot, route_sigmoid};

use super::{CpuProgram, cache::store, convolution::convolve, positions};
use crate::{
    Result,
    backend::{Batch, Bindings},
    graph::{Op, Value},
};

pub(super) fn run(program: &CpuProgram, batch: &Batch) -> Result<()> {
    let mut values = Vec::new();
    for value in program.graph.values() {
        values.push(evaluate(program, value, &values, batch)?);
        for done in &program.expiring[value.index()] {
            values[done.index()] = Vec::new();
        }
    }
    program.write_outputs(&values)
}

fn evaluate(program: &CpuProgram, value: Value, values: &[Vec<f32>], batch: &Batch) -> Result<Vec<f32>> {
    let Bindings { tokens, states, inputs, .. } = &program.bindings;
    let node = program.graph.node(value);
    let at = |value: Value| values[value.index()].as_slice();
    let width = |value: Value| program.graph.node(value).width;
    let matrix = |weight| program.matrix(weight);
    Ok(match node.op {
        Op::Input { slot } => {
            bytemuck::pod_collect_to_vec(&inputs[slot].host()?.slice(0, 4 * tokens * node.width)?.read()?)
        }
        Op::Embed { table, first, .. } => ops::embed(&matrix(table)?, first, &batch.tokens),
        Op::RmsNorm { x, norm } => ops::rms_norm(at(x), &matrix(norm.gain)?.row(0), norm),
        Op::MatMul { x, weight } => ops::matmul(at(x), &matrix(weight)?, 0..weight.rows),
        Op::Bias { x, bias } => at(x).iter().zip(matrix(bias)?.row(0).iter().cycle()).map(|(x, b)| x + b).collect(),
        Op::Scale { x, factor } => at(x).iter().map(|x| x * factor).collect(),
        Op::Angles { ref frequencies, divisors, magnitude } => {
            let divisors = divisors.map(matrix).transpose()?.map(|divisors| divisors.row(0));
            ops::angles(positions(batch), frequencies, divisors.as_deref(), magnitude)
        }
        Op::Rope { x, angles, head_size, pairing } => {
            ops::rope(at(x), node.width, at(angles), width(angles), head_size, pairing)
        }
        Op::Attention { q, k, v, heads, cache } => {
            attention::attend(at(q), heads, &batch.spans, &store(program, cache, heads, batch, [at(k), at(v)])?)
        }
        Op::Gated { gate, up, activation } => ops::gated(at(gate), at(up), activation),
        Op::Add { a, b } => at(a).iter().zip(at(b)).map(|(a, b)| a + b).collect(),
        Op::TopK { x, count } => at(x).chunks(width(x)).flat_map(|row| ops::top_k(row, count)).collect(),
        Op::Route { x, count, normalise } => {
            at(x).chunks(width(x)).flat_map(|row| ops::route(row, count, normalise)).collect()
        }
        Op::Multiply { a, b } => at(a).iter().zip(at(b)).map(|(a, b)| a * b).collect(),
        Op::Convolve { x, taps, state } => {
            let mut out = vec![0.0; at(x).len()];
            convolve(at(x), node.width, &matrix(taps)?.row(0), &states[&state], batch, &mut out)?;
            out
        }
        Op::RouteSigmoid { x, bias, count, normalise } => {
            let bias = matrix(bias)?.row(0);
            at(x).chunks(width(x)).flat_map(|row| route_sigmoid(row, &bias, count, normalise)).collect()
        }
        Op::Mixture { x, routes, experts } => {
            let stacks = [matrix(experts.gate)?, matrix(experts.up)?, matrix(experts.down)?];
            let rows = at(x).chunks(width(x)).zip(at(routes).chunks(width(routes)));
            rows.flat_map(|(x, routes)| ops::mixture(x, routes, &stacks, experts)).collect()
        }
    })
}
