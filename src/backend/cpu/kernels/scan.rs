//! A recurrent head, in chunks of tokens.
//!
//! The rows of its matrix do not depend on each other. So a few of them go through a whole chunk while they are in
//! the first cache, and the matrix is read once a chunk.

use std::ops::Range;

use super::{
    Gate,
    gate::exp,
    simd::{Isa, Kernel, Simd},
};
use crate::{
    backend::cpu::{recurrence::HeadScan, reference::sigmoid},
    graph::Rule,
};

/// Tokens whose queries and keys fit the first cache.
const CHUNK: usize = 16;
/// Sums that are under way at once, to hide the latency of each.
const ROWS: usize = 4;

pub(in crate::backend::cpu) fn scan_head(isa: Isa, scan: HeadScan<'_>) {
    isa.run(Scan(scan));
}

struct Scan<'a>(HeadScan<'a>);

/// What a token does to a row `s` with the value `v`: `s = decay * s + (write * v - erase * decay * s·k) * k`.
#[derive(Clone, Copy, Default)]
struct Update {
    decay: f32,
    write: f32,
    erase: f32,
    /// What `s·q` is multiplied by.
    read: f32,
}

impl Kernel for Scan<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut scan = self.0;
        let bytes = std::mem::take(&mut scan.state);
        if let Ok(state) = bytemuck::try_cast_slice_mut(bytes) {
            return scan_span(s, &mut scan, state);
        }
        let mut state: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
        scan_span(s, &mut scan, &mut state);
        bytes.copy_from_slice(bytemuck::cast_slice(&state));
    }
}

#[inline(always)]
fn scan_span<S: Simd>(s: S, scan: &mut HeadScan<'_>, state: &mut [f32]) {
    let shape = scan.op.shape;
    let channels = shape.channels();
    let (matrix, history) = state.split_at_mut(shape.value_size * shape.key_size);
    let mut window = history.to_vec();
    let mut convolved = vec![0.0; CHUNK.min(scan.rows.len()) * channels];
    for first in scan.rows.clone().step_by(CHUNK) {
        let rows = first..scan.rows.end.min(first + CHUNK);
        let convolved = &mut convolved[..rows.len() * channels];
        convolve(scan, rows.clone(), &mut window, convolved);
        let mut updates = [Update::default(); CHUNK];
        for ((update, row), inputs) in updates.iter_mut().zip(rows.clone()).zip(convolved.chunks(channels)) {
            *update = Update::new(s, scan, row, inputs);
        }
        for (index, four) in matrix.chunks_mut(ROWS * shape.key_size).enumerate() {
            for (&update, inputs) in updates.iter().zip(convolved.chunks_mut(channels)) {
                let (q, rest) = inputs.split_at_mut(shape.key_size);
                let (k, v) = rest.split_at_mut(shape.key_size);
                update.apply(s, four, [q, k], &mut v[index * ROWS..][..ROWS], scan.skip);
            }
        }
        for (row, inputs) in rows.zip(convolved.chunks(channels)) {
            finish(s, scan, row, &inputs[2 * shape.key_size..]);
        }
    }
    history.copy_from_slice(&window);
}

/// `window` has the inputs before `rows`, and is left with those before the next.
#[inline(always)]
fn convolve(scan: &HeadScan<'_>, rows: Range<usize>, window: &mut Vec<f32>, out: &mut [f32]) {
    let channels = scan.biases.len();
    rows.flat_map(|row| scan.inputs(row)).for_each(|part| window.extend_from_slice(part));
    for (token, out) in out.chunks_mut(channels).enumerate() {
        out.copy_from_slice(scan.biases);
        for (taps, inputs) in scan.taps.chunks(channels).zip(window[token * channels..].chunks(channels)) {
            for ((sum, tap), input) in out.iter_mut().zip(taps).zip(inputs) {
                *sum += tap * input;
            }
        }
    }
    for x in &mut *out {
        *x /= 1.0 + exp(-*x);
    }
    window.drain(..out.len());
}

impl Update {
    #[inline(always)]
    fn new<S: Simd>(s: S, scan: &HeadScan<'_>, row: usize, inputs: &[f32]) -> Self {
        let dt = scan.dt(row);
        let decay = (scan.rate * dt).exp();
        let Rule::Delta { beta, .. } = scan.op.rule else { return Self { decay, write: dt, erase: 0.0, read: 1.0 } };
        // The lengths of `q` and `k` go into these factors.
        let size = scan.op.shape.key_size;
        let q_factor = (squares(s, &inputs[..size]) + 1e-6).sqrt().recip();
        let k_factor = (squares(s, &inputs[size..2 * size]) + 1e-6).sqrt().recip();
        let write = sigmoid(scan.scalar(beta, row)) * k_factor;
        Self { decay, write, erase: write * k_factor, read: q_factor / (size as f32).sqrt() }
    }

    /// Takes [`ROWS`] rows through one token, and replaces their values with their results.
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, rows: &mut [f32], [q, k]: [&[f32]; 2], v: &mut [f32], skip: f32) {
        let [q, k] = [q, k].map(|it| it.as_chunks::<8>().0);
        let (front, back) = rows.as_chunks_mut::<8>().0.split_at_mut(2 * k.len());
        let (a, b) = front.split_at_mut(k.len());
        let (c, d) = back.split_at_mut(k.len());
        let rows = [a, b, c, &mut d[..k.len()]];

        let mut recalled = [s.splat(0.0); ROWS];
        if self.erase != 0.0 {
            for (eight, k) in k.iter().enumerate() {
                unrolled!(row in [0, 1, 2, 3] {
                    recalled[row] = s.mul_add(s.floats(&rows[row][eight]), s.floats(k), recalled[row]);
                });
            }
        }
        let mut changes = [s.splat(0.0); ROWS];
        unrolled!(row in [0, 1, 2, 3] {
            changes[row] = s.splat(self.write * v[row] - self.erase * self.decay * s.sum(recalled[row]));
        });
        let mut sums = [s.splat(0.0); ROWS];
        for (eight, (q, k)) in q.iter().zip(k).enumerate() {
            unrolled!(row in [0, 1, 2, 3] {
                let new = s.mul_add(changes[row], s.floats(k), s.mul(s.floats(&rows[row][eight]), s.splat(self.decay)));
                rows[row][eight] = s.lanes(new);
                sums[row] = s.mul_add(new, s.floats(q), sums[row]);
            });
        }
        unrolled!(row in [0, 1, 2, 3] { v[row] = self.read * s.sum(sums[row]) + skip * v[row] });
    }
}

#[inline(always)]
fn finish<S: Simd>(s: S, scan: &mut HeadScan<'_>, row: usize, result: &[f32]) {
    let gate = scan.gate(row);
    let out = &mut *scan.out[row - scan.rows.start];
    match scan.op.rule {
        Rule::Delta { epsilon, .. } => {
            let factor = (squares(s, result) / result.len() as f32 + epsilon).sqrt().recip();
            out.iter_mut().zip(result).zip(scan.gains).for_each(|((out, x), gain)| *out = x * factor * gain);
        }
        Rule::Mamba => out.copy_from_slice(result),
    }
    Kernel::run(Gate { activation: scan.op.activation, gate, up: out }, s);
}

#[inline(always)]
fn squares<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for eight in x.as_chunks::<8>().0 {
        sum = s.mul_add(s.floats(eight), s.floats(eight), sum);
    }
    s.sum(sum)
}
