//! Gates, and the exponential that they and the softmax need.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use super::{
    ROUNDER,
    simd::{Isa, Kernel, Simd},
};
use crate::graph::Activation;

/// Without a branch or a call, so that a loop of it is vectorised. It saturates beyond ±87.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // The logarithm of two, in a short part whose multiples are exact, and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 87.0);
    let rounded = x * LOG2_E + ROUNDER;
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    let r = x - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    power * (1.0 + r * (1.0 + r * (0.5 + r * tail)))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub(super) fn soft_cap(x: f32, cap: f32) -> f32 {
    cap - 2.0 * cap / (1.0 + exp(2.0 / cap * x))
}

/// Multiplies `up` by the activation of `gate`.
pub(crate) struct Gate<'a> {
    pub activation: Activation,
    pub gate: &'a [f32],
    pub up: &'a mut [f32],
}

impl Gate<'_> {
    pub fn run(self, isa: Isa) {
        isa.run(self);
    }

    #[inline(always)]
    fn each(self, gated: impl Fn(f32, f32) -> f32) {
        for (up, &x) in self.up.iter_mut().zip(self.gate) {
            *up = gated(x, *up);
        }
    }
}

impl Kernel for Gate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        match self.activation {
            Activation::Silu => self.each(|x, up| up * (x / (1.0 + exp(-x)))),
            // `1 + tanh(y)` is twice the sigmoid of `2y`.
            Activation::Gelu => {
                self.each(|x, up| up * (x / (1.0 + exp(-2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)))))
            }
            Activation::Sigmoid => self.each(|x, up| up / (1.0 + exp(-x))),
            Activation::Relu => self.each(|x, up| up * x.clamp(0.0, f32::INFINITY)),
            Activation::ClampedSilu => self.each(|x, up| {
                let x = x.clamp(f32::NEG_INFINITY, 7.0);
                (up.clamp(-7.0, 7.0) + 1.0) * x / (1.0 + exp(-1.702 * x))
            }),
        }
    }
}

pub(crate) struct SoftCap<'a> {
    pub cap: f32,
    pub numbers: &'a mut [f32],
}

impl SoftCap<'_> {
    pub fn run(self, isa: Isa) {
        isa.run(self);
    }
}

impl Kernel for SoftCap<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for number in self.numbers {
            *number = soft_cap(*number, self.cap);
        }
    }
}
