//! Quantised weights times a few tokens: one row after another, straight from memory.

use super::{
    Batch, LOOKAHEAD, Product,
    batch::Group,
    formats::{Format, Grain},
    simd::{Kernel, Simd},
};

pub(super) struct Rows<'a, F>(pub F, pub Product<'a>);

impl<F: Format> Kernel for Rows<'_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let row_bytes = self.1.row_bytes();
        let Product { weights, batch, out, stride, .. } = self.1;
        for token in 0..batch.tokens {
            let inputs = Inputs::of(batch, token);
            for (row, out) in weights.chunks_exact(row_bytes).zip(&mut out[token * stride..]) {
                *out = match F::LAYOUT.grain {
                    Grain::Block => small_blocks::<S, F>(s, row, &inputs),
                    Grain::Groups | Grain::Runs => large_blocks::<S, F>(s, row, &inputs),
                };
            }
        }
    }
}

/// One token's part of a batch.
struct Inputs<'a> {
    groups: &'a [Group],
    scales: &'a [f32],
    sums: &'a [f32],
    run_scales: &'a [f32],
    run_sums: &'a [f32],
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    fn of(batch: &'a Batch, token: usize) -> Self {
        let (first, count) = (token * batch.columns / 32, batch.columns / 32);
        Self {
            groups: &batch.groups[first..][..count],
            scales: &batch.scales[first..][..count],
            sums: &batch.sums[first..][..count],
            run_scales: batch.run_scales[first..][..count].as_flattened(),
            run_sums: batch.run_sums[first..][..count].as_flattened(),
        }
    }
}

#[inline(always)]
fn dot<S: Simd, F: Format>(s: S, block: &[u8], group: usize, inputs: &Group) -> S::Floats {
    s.dot(F::LAYOUT.quants, &[F::quants(s, block, group)], &[s.bytes(&inputs.0)])
}

#[inline(always)]
fn small_blocks<S: Simd, F: Format>(s: S, row: &[u8], x: &Inputs) -> f32 {
    let (mut scaled, mut offsets) = (s.splat(0.0), s.splat(0.0));
    for (block, i) in row.chunks_exact(F::LAYOUT.bytes).zip(0..x.groups.len()) {
        s.prefetch(block, LOOKAHEAD);
        let factors = F::factors(s, block, 0);
        scaled = s.mul_add(dot::<S, F>(s, block, 0, &x.groups[i]), s.mul(factors.scales, s.splat(x.scales[i])), scaled);
        if F::LAYOUT.offsets {
            offsets = s.mul_add(factors.offsets, s.splat(x.sums[i]), offsets);
        }
    }
    // Every lane of the offsets holds their whole sum.
    s.sum(s.mul_add(offsets, s.splat(0.125), scaled))
}

#[inline(always)]
fn large_blocks<S: Simd, F: Format>(s: S, row: &[u8], x: &Inputs) -> f32 {
    let (parts, x_scales, x_sums) =
        if F::LAYOUT.grain == Grain::Runs { (2, x.run_scales, x.run_sums) } else { (1, x.scales, x.sums) };
    let x_factors = x_scales.chunks_exact(8 * parts).zip(x_sums.chunks_exact(8 * parts));
    let inputs = x.groups.as_chunks::<8>().0.iter().zip(x_factors);
    // Two sums, so that one's multiply-add need not wait for the other's.
    let mut sums = [s.splat(0.0); 2];
    for (block, (groups, (x_scales, x_sums))) in row.chunks_exact(F::LAYOUT.bytes).zip(inputs) {
        for line in 0..F::LAYOUT.bytes.div_ceil(64) {
            s.prefetch(block, LOOKAHEAD + 64 * line);
        }
        let mut scales = [s.splat(0.0); 2];
        for part in 0..parts {
            let factors = F::factors(s, block, part);
            scales[part] = s.mul(factors.scales, s.floats(&x_scales[8 * part..]));
            if F::LAYOUT.offsets {
                sums[part] = s.mul_add(factors.offsets, s.floats(&x_sums[8 * part..]), sums[part]);
            }
        }
        unrolled!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let first = group * parts;
            let scale = s.spread(scales[first / 8], first % 8, first % 8 + parts - 1);
            sums[group % 2] = s.mul_add(dot::<S, F>(s, block, group, &groups[group]), scale, sums[group % 2]);
        });
    }
    s.sum(s.add(sums[0], sums[1]))
}
