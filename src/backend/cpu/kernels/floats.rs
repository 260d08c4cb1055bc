//! Unquantised weights times any number of tokens, in `f32`.

use std::array::from_fn;

use super::{
    Product,
    simd::{Kernel, Simd},
};

/// With 3 tokens, the sums and the operands of a tile fill 16 registers.
const ROWS: usize = 4;

pub(super) trait Float {
    /// Of 8 weights.
    const BYTES: usize;

    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats;
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct BF16;
#[allow(non_camel_case_types, reason = "named as in `DType`")]
pub(super) struct F8_E4M3;

impl Float for F32 {
    const BYTES: usize = 32;

    #[inline(always)]
    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.floats(&bytemuck::pod_read_unaligned::<[f32; 8]>(&bytes[..32]))
    }
}

impl Float for F16 {
    const BYTES: usize = 16;

    #[inline(always)]
    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.widen_halves(bytes)
    }
}

impl Float for BF16 {
    const BYTES: usize = 16;

    #[inline(always)]
    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.widen_brains(bytes)
    }
}

impl Float for F8_E4M3 {
    const BYTES: usize = 8;

    /// Its bits, moved into a half, stand for a 256th of its value. That holds for the subnormal ones too.
    #[inline(always)]
    fn widen<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        let mut halves = [0u16; 8];
        for (half, &byte) in halves.iter_mut().zip(&bytes[..8]) {
            let code = u16::from(byte);
            let nan = if code & 127 == 127 { 0x7e00 } else { 0 };
            *half = (code & 128) << 8 | (code & 127) << 7 | nan;
        }
        s.mul(s.widen_halves(bytemuck::bytes_of(&halves)), s.splat(256.0))
    }
}

pub(super) struct Tiles<'a, F>(pub F, pub Product<'a>);

impl<F: Float> Kernel for Tiles<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let row_bytes = self.1.row_bytes();
        let Product { weights, batch, out, stride, .. } = self.1;
        let eights = batch.columns.div_ceil(8);
        let inputs = |token: usize| &batch.floats.as_chunks::<8>().0[token * eights..][..eights];
        for (index, panel) in weights.chunks(ROWS * row_bytes).enumerate() {
            let count = panel.len() / row_bytes;
            // Rows past the end repeat the last.
            let rows = from_fn(|row| &panel[row.min(count - 1) * row_bytes..][..row_bytes]);
            let mut write = |token: usize, sums: &[f32; ROWS]| {
                out[token * stride + index * ROWS..][..count].copy_from_slice(&sums[..count]);
            };
            let in_threes = batch.tokens / 3 * 3;
            for first in (0..in_threes).step_by(3) {
                let sums = tile::<S, F, 3>(s, rows, from_fn(|token| inputs(first + token)));
                (first..).zip(&sums).for_each(|(token, sums)| write(token, sums));
            }
            for token in in_threes..batch.tokens {
                write(token, &tile::<S, F, 1>(s, rows, [inputs(token)])[0]);
            }
        }
    }
}

#[inline(always)]
fn tile<S: Simd, F: Float, const TOKENS: usize>(
    s: S,
    rows: [&[u8]; ROWS],
    inputs: [&[[f32; 8]]; TOKENS],
) -> [[f32; ROWS]; TOKENS] {
    let row_bytes = rows[0].len();
    let mut sums = [[s.splat(0.0); ROWS]; TOKENS];
    let [a, b, c, d] = rows.map(|row| row.chunks_exact(F::BYTES));
    for (eight, (((a, b), c), d)) in a.zip(b).zip(c).zip(d).enumerate() {
        // The next rows, in the order of their bytes.
        for line in 0..(ROWS * F::BYTES).div_ceil(64) {
            s.prefetch(rows[0], ROWS * (row_bytes + eight * F::BYTES) + 64 * line);
        }
        add_eight::<S, F, TOKENS>(s, [a, b, c, d], inputs, eight, &mut sums);
    }
    let (whole, rest) = (row_bytes / F::BYTES, row_bytes % F::BYTES);
    if rest > 0 {
        let mut padded = [[0; 32]; ROWS];
        for (padded, row) in padded.iter_mut().zip(rows) {
            padded[..rest].copy_from_slice(&row[row_bytes - rest..]);
        }
        add_eight::<S, F, TOKENS>(s, from_fn(|row| &padded[row][..]), inputs, whole, &mut sums);
    }
    let mut totals = [[0.0; ROWS]; TOKENS];
    for token in 0..TOKENS {
        unrolled!(row in [0, 1, 2, 3] { totals[token][row] = s.sum(sums[token][row]) });
    }
    totals
}

#[inline(always)]
fn add_eight<S: Simd, F: Float, const TOKENS: usize>(
    s: S,
    weights: [&[u8]; ROWS],
    inputs: [&[[f32; 8]]; TOKENS],
    eight: usize,
    sums: &mut [[S::Floats; ROWS]; TOKENS],
) {
    let inputs = inputs.map(|inputs| &inputs[eight]);
    unrolled!(row in [0, 1, 2, 3] {
        let weights = F::widen(s, weights[row]);
        for (sums, inputs) in sums.iter_mut().zip(inputs) {
            sums[row] = s.mul_add(weights, s.floats(inputs), sums[row]);
        }
    });
}
