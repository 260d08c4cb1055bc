//! Kernels that do one thing only, to measure what the machine can reach.

use std::hint::black_box;

use super::{
    LOOKAHEAD,
    simd::{Isa, Kernel, Simd},
};

/// Enough independent sums to keep two multipliers busy.
const CHAINS: usize = 12;

pub(crate) fn read(isa: Isa, bytes: &[u8]) {
    isa.run(Read(bytes));
}

/// Returns the number of operations.
pub(crate) fn multiply(isa: Isa, rounds: usize) -> usize {
    isa.run(Multiply(rounds));
    2 * 8 * CHAINS * rounds
}

struct Read<'a>(&'a [u8]);

impl Kernel for Read<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut sums = s.repeat_word(0);
        for line in self.0.as_chunks::<64>().0 {
            s.prefetch(line, LOOKAHEAD);
            sums = s.add_bytes(sums, s.add_bytes(s.bytes(line), s.bytes(&line[32..])));
        }
        black_box(sums);
    }
}

struct Multiply(usize);

impl Kernel for Multiply {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (half, mut sums) = black_box((s.splat(0.5), [s.splat(1.0); CHAINS]));
        for _ in 0..self.0 {
            unrolled!(i in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] { sums[i] = s.mul_add(sums[i], half, half) });
        }
        black_box(sums);
    }
}
