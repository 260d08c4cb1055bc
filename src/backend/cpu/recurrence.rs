//! Cuts a recurrence into one piece of work for each head of each sequence.

use std::ops::Range;

use super::CpuProgram;
use crate::{
    Result,
    backend::Batch,
    graph::{Recurrence, RecurrentHeads, Rule, Value},
};

/// One head, over the tokens of one span.
pub(super) struct HeadScan<'a> {
    pub op: &'a Recurrence,
    values: &'a [Vec<f32>],
    head: usize,
    /// Of the step.
    pub rows: Range<usize>,
    pub taps: &'a [f32],
    pub biases: &'a [f32],
    pub gains: &'a [f32],
    step_bias: f32,
    pub rate: f32,
    pub skip: f32,
    /// The state, as the operation lays it out.
    pub state: &'a mut [u8],
    /// A result for each of the rows.
    pub out: Vec<&'a mut [f32]>,
}

impl<'a> HeadScan<'a> {
    /// Its `q`, `k` and `v` in a row of the step.
    pub fn inputs(&self, row: usize) -> [&'a [f32]; 3] {
        let Recurrence { q, k, v, shape, .. } = *self.op;
        let key_head = row * shape.key_heads + shape.key_head(self.head);
        let [q, k] = [q, k].map(|it| &self.values[it.index()][key_head * shape.key_size..][..shape.key_size]);
        [q, k, self.of_head(v, row, shape.value_size)]
    }

    pub fn gate(&self, row: usize) -> &'a [f32] {
        self.of_head(self.op.gate, row, self.op.shape.value_size)
    }

    pub fn dt(&self, row: usize) -> f32 {
        let x = self.scalar(self.op.step, row) + self.step_bias;
        // Beyond this, softplus is the identity in an `f32`, and its exponential would soon overflow.
        if x > 20.0 { x } else { x.exp().ln_1p() }
    }

    pub fn scalar(&self, value: Value, row: usize) -> f32 {
        self.of_head(value, row, 1)[0]
    }

    fn of_head(&self, value: Value, row: usize, size: usize) -> &'a [f32] {
        &self.values[value.index()][(row * self.op.shape.heads + self.head) * size..][..size]
    }
}

/// Gives `run` all the pieces, with the states of sequences that start here cleared.
pub(super) fn scan(
    program: &CpuProgram,
    op: &Recurrence,
    batch: &Batch,
    values: &[Vec<f32>],
    out: &mut [f32],
    run: impl FnOnce(Vec<HeadScan<'_>>),
) -> Result<()> {
    let shape @ RecurrentHeads { heads, value_size, taps, .. } = op.shape;
    let parameters = program.matrix(op.parameters)?;
    let parameters = parameters.singles(0);
    let head_bytes = 4 * shape.floats_a_head();
    let states = program.bindings.states[&op.state].host()?;
    let slots =
        batch.spans.iter().map(|span| states.slice(span.slot * heads * head_bytes, heads * head_bytes)?.write());
    let mut slots = slots.collect::<Result<Vec<_>>>()?;

    let mut results = out.chunks_mut(value_size);
    let mut scans = Vec::new();
    let mut first = 0;
    for (span, slot) in batch.spans.iter().zip(&mut slots) {
        if span.position == 0 {
            slot.fill(0);
        }
        let each = slot.chunks_mut(head_bytes).zip(parameters.chunks(shape.parameters_a_head()));
        scans.extend(each.enumerate().map(|(head, (state, parameters))| {
            let (taps, rest) = parameters.split_at(taps * shape.channels());
            let (biases, rest) = rest.split_at(shape.channels());
            let (gains, scalars) = rest.split_at(value_size);
            let [step_bias, rate] = [scalars[0], scalars[1]];
            let skip = if op.rule == Rule::Mamba { scalars[2] } else { 0.0 };
            let rows = first..first + span.rows;
            HeadScan { op, values, head, rows, taps, biases, gains, step_bias, rate, skip, state, out: Vec::new() }
        }));
        let own = scans.len() - heads;
        for (index, result) in results.by_ref().take(span.rows * heads).enumerate() {
            scans[own + index % heads].out.push(result);
        }
        first += span.rows;
    }
    run(scans);
    Ok(())
}
