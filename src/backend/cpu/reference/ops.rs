//! Each operation, written as its definition.

use std::ops::Range;

use crate::{
    backend::cpu::matrix::Matrix,
    graph::{Activation, Experts, Norm, Pairing},
    threads,
};

/// Sixteen running sums, which the compiler keeps in vector registers.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub(super) fn embed(table: &Matrix, first: usize, tokens: &[u32]) -> Vec<f32> {
    let rows = tokens.iter().map(|&token| (token as usize).checked_sub(first).filter(|&row| row < table.weight.rows));
    rows.flat_map(|row| row.map_or_else(|| vec![0.0; table.weight.columns], |row| table.row(row))).collect()
}

pub(super) fn rms_norm(x: &[f32], gain: &[f32], Norm { epsilon, plus_one, .. }: Norm) -> Vec<f32> {
    let runs = x.chunks(gain.len()).flat_map(|run| {
        let factor = (dot(run, run) / run.len() as f32 + epsilon).sqrt().recip();
        run.iter().zip(gain).map(move |(x, gain)| x * factor * (gain + f32::from(plus_one)))
    });
    runs.collect()
}

pub(super) fn matmul(x: &[f32], matrix: &Matrix, rows: Range<usize>) -> Vec<f32> {
    const ROWS_A_SHARE: usize = 64;
    let columns = matrix.weight.columns;
    let tokens = x.len() / columns;
    let mut by_row = vec![0.0; rows.len() * tokens];
    threads::share_out(rows.step_by(ROWS_A_SHARE).zip(by_row.chunks_mut(ROWS_A_SHARE * tokens)), |(first, sums)| {
        let mut weights = vec![0.0; columns];
        for (row, sums) in (first..).zip(sums.chunks_mut(tokens)) {
            matrix.decode(row, &mut weights);
            sums.iter_mut().zip(x.chunks(columns)).for_each(|(sum, input)| *sum = dot(&weights, input));
        }
    });
    (0..tokens).flat_map(|token| by_row[token..].iter().step_by(tokens).copied()).collect()
}

pub(super) fn angles(
    positions: impl Iterator<Item = usize>,
    frequencies: &[f32],
    divisors: Option<&[f32]>,
    magnitude: f32,
) -> Vec<f32> {
    let turns = positions.flat_map(|position| {
        frequencies.iter().enumerate().flat_map(move |(pair, &frequency)| {
            let divisor = divisors.map_or(1.0, |divisors| divisors[pair]);
            let angle = position as f64 * f64::from(frequency) / f64::from(divisor);
            [angle.cos() as f32 * magnitude, angle.sin() as f32 * magnitude]
        })
    });
    turns.collect()
}

pub(super) fn rope(x: &[f32], width: usize, angles: &[f32], rotated: usize, head: usize, pairing: Pairing) -> Vec<f32> {
    let mut out = x.to_vec();
    for (index, (from, to)) in x.chunks(head).zip(out.chunks_mut(head)).enumerate() {
        let turns = &angles[index * head / width * rotated..][..rotated];
        for (pair, &[cos, sin]) in turns.as_chunks().0.iter().enumerate() {
            let (a, b) = match pairing {
                Pairing::Adjacent => (from[2 * pair], from[2 * pair + 1]),
                Pairing::Halves => (from[pair], from[pair + rotated / 2]),
            };
            (to[2 * pair], to[2 * pair + 1]) = (a * cos - b * sin, a * sin + b * cos);
        }
    }
    out
}

pub(super) fn top_k(row: &[f32], count: usize) -> Vec<f32> {
    let key = |index: usize| if row[index].is_nan() { f32::NAN } else { row[index] };
    let best_first = |&a: &usize, &b: &usize| key(b).total_cmp(&key(a)).then(a.cmp(&b));
    let mut indices: Vec<usize> = (0..row.len()).collect();
    indices.select_nth_unstable_by(count - 1, best_first);
    indices[..count].sort_unstable_by(best_first);
    indices[..count].iter().flat_map(|&index| [row[index], index as f32]).collect()
}

pub(super) fn gated(gate: &[f32], up: &[f32], activation: Activation) -> Vec<f32> {
    let activate = |x: f32| match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => 0.5 * x * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
    };
    gate.iter().zip(up).map(|(&gate, up)| activate(gate) * up).collect()
}

pub(super) fn route(logits: &[f32], count: usize, normalise: bool) -> Vec<f32> {
    let mut routes = top_k(logits, count);
    let peak = routes[0];
    let (pool, stride) = if normalise { (&routes[..], 2) } else { (logits, 1) };
    let total: f32 = pool.iter().step_by(stride).map(|logit| (logit - peak).exp()).sum();
    routes.iter_mut().step_by(2).for_each(|logit| *logit = (*logit - peak).exp() / total);
    routes
}

pub(crate) fn route_sigmoid(logits: &[f32], bias: &[f32], count: usize, normalise: bool) -> Vec<f32> {
    let scores = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    let ranked = top_k(&Vec::from_iter(scores.iter().zip(bias).map(|(score, bias)| score + bias)), count);
    let chosen = || ranked.chunks(2).map(|pair| pair[1] as usize);
    // All the scores may be zero.
    let total = if normalise { chosen().map(|expert| scores[expert]).sum::<f32>() + 1e-20 } else { 1.0 };
    chosen().flat_map(|expert| [scores[expert] / total, expert as f32]).collect()
}

/// One token through its experts.
pub(super) fn mixture(x: &[f32], routes: &[f32], [gate, up, down]: &[Matrix; 3], experts: Experts) -> Vec<f32> {
    let mut sums = vec![0.0; experts.down.rows / experts.count];
    for &[share, number] in routes.as_chunks().0 {
        let Some(index) = (number as usize).checked_sub(experts.first).filter(|&it| it < experts.count) else {
            continue;
        };
        let times = |x: &[f32], stack: &Matrix| {
            let rows = stack.weight.rows / experts.count;
            matmul(x, stack, index * rows..(index + 1) * rows)
        };
        let out = times(&gated(&times(x, gate), &times(x, up), experts.activation), down);
        sums.iter_mut().zip(out).for_each(|(sum, out)| *sum += share * out);
    }
    sums
}
