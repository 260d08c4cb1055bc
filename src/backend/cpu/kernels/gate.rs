//! Gates, and the exponential that they and the softmax need.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use super::{
    ROUNDER,
    simd::{Isa, Kernel, Simd},
};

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

/// Multiplies `up` by the activation of `gate`: GELU, or else SiLU.
pub(crate) struct Gate<'a> {
    pub gelu: bool,
    pub gate: &'a [f32],
    pub up: &'a mut [f32],
}

impl Gate<'_> {
    pub fn run(self, isa: Isa) {
        isa.run(self);
    }
}

impl Kernel for Gate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        // Both are `x` times a sigmoid, since `1 + tanh(y)` is twice the sigmoid of `2y`.
        let (linear, cubic) = if self.gelu { (2.0 * FRAC_2_PI.sqrt(), 0.044715) } else { (1.0, 0.0) };
        for (up, &x) in self.up.iter_mut().zip(self.gate) {
            *up *= x / (1.0 + exp(-linear * (x + cubic * x * x * x)));
        }
    }
}
