//! Each operation, written as its definition.

use std::ops::Range;

use crate::{
    backend::cpu::matrix::{Matrix, Stacks},
    graph::{Activation, Adjustment, Experts, Function, Norm, Pairing},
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

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn gated(gate: &[f32], up: &[f32], activation: Activation) -> Vec<f32> {
    let apply = |(&x, &up): (&f32, &f32)| match activation {
        Activation::Silu => x / (1.0 + (-x).exp()) * up,
        Activation::Gelu => {
            0.5 * x * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
        }
        Activation::Sigmoid => sigmoid(x) * up,
        Activation::Relu => x.clamp(0.0, f32::INFINITY) * up,
        Activation::ClampedSilu => {
            let x = x.clamp(f32::NEG_INFINITY, 7.0);
            x * sigmoid(1.702 * x) * (up.clamp(-7.0, 7.0) + 1.0)
        }
    };
    gate.iter().zip(up).map(apply).collect()
}

/// `clamp` keeps NaN, which must reach the logits to be reported. `max` would drop it.
pub(crate) fn map(x: f32, function: Function) -> f32 {
    match function {
        Function::Silu => x * sigmoid(x),
        Function::ReluSquared => x.clamp(0.0, f32::INFINITY) * x,
        Function::SoftCap(cap) => cap * (x / cap).tanh(),
        Function::SignedRoot if x == 0.0 => 0.0,
        Function::SignedRoot => x.abs().max(1e-6).sqrt() * x.signum(),
    }
}

pub(super) fn route(logits: &[f32], count: usize, normalise: bool) -> Vec<f32> {
    softmax_shares(logits, top_k(logits, count), normalise)
}

/// Turns the logits in `routes` into shares.
fn softmax_shares(logits: &[f32], mut routes: Vec<f32>, normalise: bool) -> Vec<f32> {
    let peak = routes[0];
    let (pool, stride) = if normalise { (&routes[..], 2) } else { (logits, 1) };
    let total: f32 = pool.iter().step_by(stride).map(|logit| (logit - peak).exp()).sum();
    routes.iter_mut().step_by(2).for_each(|logit| *logit = (*logit - peak).exp() / total);
    routes
}

pub(crate) fn route_sigmoid(logits: &[f32], bias: &[f32], count: usize, normalise: bool) -> Vec<f32> {
    route_groups(logits, Some(bias), count, normalise, [1, 1])
}

pub(crate) fn route_groups(
    logits: &[f32],
    bias: Option<&[f32]>,
    count: usize,
    normalise: bool,
    [kept_groups, groups]: [usize; 2],
) -> Vec<f32> {
    let mut ratings = match bias {
        Some(bias) => Vec::from_iter(logits.iter().zip(bias).map(|(&logit, bias)| sigmoid(logit) + bias)),
        None => logits.to_vec(),
    };
    if kept_groups < groups {
        let size = logits.len() / groups;
        let counted = if bias.is_some() { 2 } else { 1 };
        let rate = |group: &[f32]| top_k(group, counted).iter().step_by(2).sum();
        let kept = top_k(&Vec::from_iter(ratings.chunks(size).map(rate)), kept_groups);
        let is_left_out = |group: usize| kept.chunks(2).all(|pair| pair[1] as usize != group);
        ratings.chunks_mut(size).enumerate().filter(|it| is_left_out(it.0)).for_each(|it| it.1.fill(f32::NEG_INFINITY));
    }
    let ranked = top_k(&ratings, count);
    if bias.is_none() {
        return softmax_shares(logits, ranked, normalise);
    }
    let chosen = || ranked.chunks(2).map(|pair| pair[1] as usize);
    // All the scores may be zero.
    let total = if normalise { chosen().map(|expert| sigmoid(logits[expert])).sum::<f32>() + 1e-20 } else { 1.0 };
    chosen().flat_map(|expert| [sigmoid(logits[expert]) / total, expert as f32]).collect()
}

/// Fills `out` as [`SelectBlocks`](crate::graph::SelectBlocks) says.
pub(crate) fn best_blocks(scores: &[f32], out: &mut [f32]) {
    let mut blocks = Vec::from_iter(0..scores.len());
    if blocks.len() > out.len() {
        blocks.select_nth_unstable_by(out.len(), |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        blocks.truncate(out.len());
        blocks.sort_unstable();
    }
    out.fill(0.0);
    out.iter_mut().zip(blocks).for_each(|(out, block)| *out = block as f32);
}

pub(crate) fn adjust(products: &mut [f32], adjustment: Adjustment, row: &[f32]) {
    match adjustment {
        Adjustment::Bias(_) => products.iter_mut().zip(row).for_each(|(product, bias)| *product += bias),
        Adjustment::Gain(_) => products.iter_mut().zip(row).for_each(|(product, gain)| *product *= gain),
    }
}

/// One token through its experts.
pub(in crate::backend::cpu) fn reroute(routes: &[f32], table: &[f32], out: &mut [f32]) {
    for (&[share, expert], out) in routes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *out = [share, table[(expert as usize).min(table.len() - 1)]];
    }
}

pub(super) fn mixture(x: &[f32], routes: &[f32], stacks: &Stacks, experts: Experts) -> Vec<f32> {
    let mut sums = vec![0.0; experts.down.rows / experts.count];
    for &[share, number] in routes.as_chunks().0 {
        let Some(index) = (number as usize).checked_sub(experts.first).filter(|&it| it < experts.count) else {
            continue;
        };
        let times = |x: &[f32], stack: &Matrix| {
            let rows = stack.weight.rows / experts.count;
            matmul(x, stack, index * rows..(index + 1) * rows)
        };
        let mut inner = [times(x, &stacks.gate), times(x, &stacks.up)].concat();
        stacks.inner.iter().for_each(|(adjustment, table)| adjust(&mut inner, *adjustment, &table.row(index)));
        let (gate, up) = inner.split_at(experts.down.columns);
        let mut out = times(&gated(gate, up, experts.activation), &stacks.down);
        stacks.outer.iter().for_each(|(adjustment, table)| adjust(&mut out, *adjustment, &table.row(index)));
        sums.iter_mut().zip(out).for_each(|(sum, out)| *sum += share * out);
    }
    sums
}
