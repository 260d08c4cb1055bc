//! The cheap operations, on one row each.

use super::Context;
use crate::{
    backend::cpu::{
        kernels::{Gate, SoftCap},
        reference::{self, dot},
    },
    graph::{Activation, Function, Norm, Pairing},
};

pub(super) fn rms_norm(x: &[f32], gain: &[f32], Norm { epsilon, plus_one, .. }: Norm, out: &mut [f32]) {
    let factor = (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip();
    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
        *out = x * factor * (gain + f32::from(plus_one));
    }
}

pub(super) fn angles(position: usize, frequencies: &[f32], divisors: &[f32], magnitude: f32, out: &mut [f32]) {
    for ((out, &frequency), &divisor) in out.as_chunks_mut().0.iter_mut().zip(frequencies).zip(divisors) {
        let (sin, cos) = (position as f64 * f64::from(frequency) / f64::from(divisor)).sin_cos();
        *out = [cos as f32 * magnitude, sin as f32 * magnitude];
    }
}

/// Turns one head.
pub(super) fn rope(x: &[f32], angles: &[f32], pairing: Pairing, out: &mut [f32]) {
    let (rotated, kept) = out.split_at_mut(angles.len());
    kept.copy_from_slice(&x[angles.len()..]);
    for (pair, (out, &[cos, sin])) in rotated.as_chunks_mut().0.iter_mut().zip(angles.as_chunks().0).enumerate() {
        let (a, b) = match pairing {
            Pairing::Adjacent => (x[2 * pair], x[2 * pair + 1]),
            Pairing::Halves => (x[pair], x[pair + angles.len() / 2]),
        };
        *out = [a * cos - b * sin, a * sin + b * cos];
    }
}

pub(super) fn gate(cx: Context, activation: Activation, gate: &[f32], up: &mut [f32]) {
    Gate { activation, gate, up }.run(cx.isa);
}

pub(super) fn map(cx: Context, function: Function, x: &[f32], out: &mut [f32]) {
    out.copy_from_slice(x);
    match function {
        Function::Silu => gate(cx, Activation::Sigmoid, x, out),
        Function::ReluSquared => gate(cx, Activation::Relu, x, out),
        Function::SoftCap(cap) => SoftCap { cap, numbers: out }.run(cx.isa),
        Function::SignedRoot => out.iter_mut().for_each(|it| *it = reference::map(*it, function)),
    }
}

/// By insertion: after the first few, hardly a number beats the last of the best.
pub(super) fn top_k(x: &[f32], out: &mut [f32]) {
    let best = out.as_chunks_mut::<2>().0;
    let key = |number: f32| if number.is_nan() { f32::NAN } else { number };
    let mut floor = f32::NEG_INFINITY;
    for (index, &number) in x.iter().enumerate() {
        if number < floor {
            continue;
        }
        let (held, last) = (index.min(best.len()), index.min(best.len() - 1));
        let place = best[..held].partition_point(|&[it, _]| key(it).total_cmp(&key(number)).is_ge());
        if place < best.len() {
            best.copy_within(place..last, place + 1);
            best[place] = [number, index as f32];
        }
        if last + 1 == best.len() {
            floor = best[last][0];
        }
    }
}

pub(super) fn route(logits: &[f32], normalise: bool, out: &mut [f32]) {
    top_k(logits, out);
    let peak = out[0];
    let (pool, stride) = if normalise { (&*out, 2) } else { (logits, 1) };
    let total: f32 = pool.iter().step_by(stride).map(|logit| (logit - peak).exp()).sum();
    out.iter_mut().step_by(2).for_each(|logit| *logit = (*logit - peak).exp() / total);
}
