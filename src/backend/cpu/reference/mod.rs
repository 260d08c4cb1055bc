//! Runs a graph by the definitions of its operations, in `f32`, with no thought for speed.

mod attention;
mod ops;
mod recurrence;

pub(super) use attention::Queries;
pub(super) use ops::{adjust, best_blocks, dot, map, reroute, route_groups, route_sigmoid, sigmoid};

use super::{
    CpuProgram, cache::store, columns, convolution::convolve, ngrams::embed_ngrams, positions, recurrence::scan,
};
use crate::{
    Result,
    backend::{Batch, Bindings},
    graph::{Op, Value},
    threads,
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
    let row = |value: Value, token: usize| &at(value)[token * width(value)..][..width(value)];
    let by_row = |fill: &dyn Fn(usize, &mut [f32])| {
        let mut out = vec![0.0; tokens * node.width];
        out.chunks_mut(node.width).enumerate().for_each(|(token, out)| fill(token, out));
        out
    };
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
        Op::Attention { .. } | Op::Attend(_) => {
            let attend = node.op.as_attention().expect("both are attention");
            let sinks = program.vector(attend.form.sinks)?;
            let queries = Queries { q: at(attend.q), sinks: sinks.as_deref(), blocks: attend.blocks.map(at) };
            attention::attend(&attend, &queries, &batch.spans, &store(program, &node.op, batch, values)?)
        }
        Op::SelectBlocks(select) => {
            attention::select_blocks(&select, at(select.q), &store(program, &node.op, batch, values)?)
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
        Op::RouteGroups { x, bias, count, normalise, groups, kept_groups } => {
            let bias = program.vector(bias)?;
            let route = |row| route_groups(row, bias.as_deref(), count, normalise, [kept_groups, groups]);
            at(x).chunks(width(x)).flat_map(route).collect()
        }
        Op::Mixture { x, routes, experts } | Op::AdjustedMixture { x, routes, experts } => {
            let stacks = program.stacks(experts)?;
            let rows = at(x).chunks(width(x)).zip(at(routes).chunks(width(routes)));
            rows.flat_map(|(x, routes)| ops::mixture(x, routes, &stacks, experts)).collect()
        }
        Op::Reroute { routes, table } => {
            let table = matrix(table)?.row(0);
            by_row(&|token, out| reroute(row(routes, token), &table, out))
        }
        Op::Gain { x, gain } => at(x).iter().zip(matrix(gain)?.row(0).iter().cycle()).map(|(x, g)| x * g).collect(),
        Op::Map { x, function } => at(x).iter().map(|&x| map(x, function)).collect(),
        Op::Broadcast { x, each, .. } => by_row(&|token, out| columns::broadcast(row(x, token), each, out)),
        Op::Reduce { x, each, .. } => by_row(&|token, out| columns::reduce(row(x, token), each, out)),
        Op::Join { a, b, heads } => by_row(&|token, out| columns::join(row(a, token), row(b, token), heads, out)),
        Op::MatMulHeads { x, weight, heads } => {
            let stack = matrix(weight)?;
            let size = weight.rows / heads;
            let inputs = at(x).chunks(weight.columns).zip((0..heads).cycle());
            inputs.flat_map(|(x, head)| ops::matmul(x, &stack, head * size..(head + 1) * size)).collect()
        }
        Op::Recur(ref op) => {
            let mut out = vec![0.0; tokens * node.width];
            scan(program, op, batch, values, &mut out, |heads| drop(threads::share_out(heads, recurrence::scan_head)))?;
            out
        }
        Op::EmbedNgrams { tokens, table, ref hash } => {
            let table = matrix(table)?;
            by_row(&|token, out| embed_ngrams(row(tokens, token), &table, hash, out))
        }
    })
}
