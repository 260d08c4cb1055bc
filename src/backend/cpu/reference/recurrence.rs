//! A recurrent head, one token after another.

use super::ops::{dot, gated, sigmoid};
use crate::{backend::cpu::recurrence::HeadScan, graph::Rule};

pub(super) fn scan_head(mut scan: HeadScan<'_>) {
    let shape = scan.op.shape;
    let channels = shape.channels();
    let mut matrix: Vec<f32> = bytemuck::pod_collect_to_vec(scan.state);
    let mut window = matrix.split_off(shape.value_size * shape.key_size);
    for (index, row) in scan.rows.clone().enumerate() {
        window.extend(scan.inputs(row).concat());
        let convolved = (0..channels).map(|channel| {
            let products = (channel..window.len()).step_by(channels).map(|at| scan.taps[at] * window[at]);
            scan.biases[channel] + products.sum::<f32>()
        });
        let convolved = Vec::from_iter(convolved.map(|x| x * sigmoid(x)));
        window.drain(..channels);
        let (q, rest) = convolved.split_at(shape.key_size);
        let (k, v) = rest.split_at(shape.key_size);

        let dt = scan.dt(row);
        matrix.iter_mut().for_each(|it| *it *= (scan.rate * dt).exp());
        let rows = matrix.chunks_mut(shape.key_size).zip(v);
        let result = match scan.op.rule {
            Rule::Delta { beta, epsilon } => {
                let [q, k] = [q, k].map(unit_length);
                let beta = sigmoid(scan.scalar(beta, row));
                let read = Vec::from_iter(rows.map(|(row, v)| {
                    add_multiple(beta * (v - dot(row, &k)), &k, row);
                    dot(row, &q) / (shape.key_size as f32).sqrt()
                }));
                let factor = (dot(&read, &read) / read.len() as f32 + epsilon).sqrt().recip();
                Vec::from_iter(read.iter().zip(scan.gains).map(|(x, gain)| x * factor * gain))
            }
            Rule::Mamba => Vec::from_iter(rows.map(|(row, v)| {
                add_multiple(dt * v, k, row);
                dot(row, q) + scan.skip * v
            })),
        };
        let result = gated(scan.gate(row), &result, scan.op.activation);
        scan.out[index].copy_from_slice(&result);
    }
    scan.state.copy_from_slice(bytemuck::cast_slice(&[matrix, window].concat()));
}

fn unit_length(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + 1e-6).sqrt();
    x.iter().map(|it| it / length).collect()
}

fn add_multiple(factor: f32, x: &[f32], sums: &mut [f32]) {
    sums.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}
