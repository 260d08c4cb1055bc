//! Quantised weights times a few tokens: one row after another, straight from memory.

use std::array::from_fn;

use super::{
    Batch, LOOKAHEAD, Product,
    batch::Group,
    formats::{Format, Grain, LONGEST_BUNDLE},
    padded,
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
fn prefetch<S: Simd>(s: S, blocks: &[u8]) {
    for line in 0..blocks.len().div_ceil(64) {
        s.prefetch(blocks, LOOKAHEAD + 64 * line);
    }
}

/// The dot products of four groups, each given by its block and its index there.
#[inline(always)]
fn four_dots<S: Simd, F: Format>(s: S, groups: [(&[u8], usize); 4], inputs: &[Group]) -> S::Floats {
    let (mut w, mut x) = ([s.repeat_word(0); 4], [s.repeat_word(0); 4]);
    unrolled!(i in [0, 1, 2, 3] { (w[i], x[i]) = (F::quants(s, groups[i].0, groups[i].1), s.bytes(&inputs[i].0)) });
    s.four_dots(F::LAYOUT.quants, w, x)
}

#[inline(always)]
fn small_blocks<S: Simd, F: Format>(s: S, row: &[u8], x: &Inputs) -> f32 {
    let bytes = F::LAYOUT.bytes;
    let x_factors = x.scales.as_chunks::<4>().0.iter().zip(x.sums.as_chunks::<4>().0);
    let inputs = x.groups.as_chunks::<4>().0.iter().zip(x_factors);
    let (mut scaled, mut offsets) = (s.splat(0.0), s.splat(0.0));
    for (blocks, (groups, (x_scales, x_sums))) in row.chunks_exact(4 * bytes).zip(inputs) {
        prefetch(s, blocks);
        let (factors, dots) =
            (F::factors(s, blocks, 0), four_dots::<S, F>(s, from_fn(|i| (&blocks[i * bytes..], 0)), groups));
        scaled = s.mul_add(dots, s.mul(factors.scales, s.four_twice(x_scales)), scaled);
        if F::LAYOUT.offsets {
            offsets = s.mul_add(factors.offsets, s.four_twice(x_sums), offsets);
        }
    }
    // The offsets of four blocks are in two lanes each, and those of a single block in all eight.
    for i in x.groups.len() / 4 * 4..x.groups.len() {
        let block = &row[i * bytes..][..bytes];
        prefetch(s, block);
        let factors = F::factors(s, block, 0);
        let dot = s.dot(F::LAYOUT.quants, &[F::quants(s, block, 0)], &[s.bytes(&x.groups[i].0)]);
        scaled = s.mul_add(dot, s.mul(factors.scales, s.splat(x.scales[i])), scaled);
        if F::LAYOUT.offsets {
            offsets = s.mul_add(factors.offsets, s.splat(x.sums[i] / 4.0), offsets);
        }
    }
    s.sum(if F::LAYOUT.offsets { s.mul_add(offsets, s.splat(0.5), scaled) } else { scaled })
}

#[inline(always)]
fn large_blocks<S: Simd, F: Format>(s: S, row: &[u8], x: &Inputs) -> f32 {
    let (parts, x_scales, x_sums) =
        if F::LAYOUT.grain == Grain::Runs { (2, x.run_scales, x.run_sums) } else { (1, x.scales, x.sums) };
    let x_factors = x_scales.chunks_exact(8 * parts).zip(x_sums.chunks_exact(8 * parts));
    let (x_blocks, last_groups) = x.groups.as_chunks::<8>();
    // Two sums, so that one's multiply-add need not wait for the other's.
    let mut sums = [s.splat(0.0); 2];
    for (block, (groups, (x_scales, x_sums))) in row.chunks_exact(F::LAYOUT.bytes).zip(x_blocks.iter().zip(x_factors)) {
        prefetch(s, block);
        add_large_block::<S, F>(s, block, groups, x_scales, x_sums, &mut sums);
    }
    if F::BUNDLED && !last_groups.is_empty() {
        let bundle = padded::<_, LONGEST_BUNDLE>(&row[x_blocks.len() * F::LAYOUT.bytes..]);
        let first = x_blocks.len() * 8 * parts;
        let x_scales = padded::<_, 16>(&x_scales[first..]);
        let x_sums = padded::<_, 16>(&x_sums[first..]);
        add_large_block::<S, F>(s, &bundle, &padded(last_groups), &x_scales, &x_sums, &mut sums);
    }
    s.sum(s.add(sums[0], sums[1]))
}

#[inline(always)]
fn add_large_block<S: Simd, F: Format>(
    s: S,
    block: &[u8],
    groups: &[Group; 8],
    x_scales: &[f32],
    x_sums: &[f32],
    sums: &mut [S::Floats; 2],
) {
    let parts = if F::LAYOUT.grain == Grain::Runs { 2 } else { 1 };
    let mut scales = [s.splat(0.0); 2];
    for part in 0..parts {
        let factors = F::factors(s, block, part);
        scales[part] = s.mul(factors.scales, s.floats(&x_scales[8 * part..]));
        if F::LAYOUT.offsets {
            sums[part] = s.mul_add(factors.offsets, s.floats(&x_sums[8 * part..]), sums[part]);
        }
    }
    unrolled!(side in [0, 1] {
        let dots = four_dots::<S, F>(s, from_fn(|i| (block, 4 * side + i)), &groups[4 * side..]);
        let scales = match parts {
            2 => s.permute(scales[side], [0, 2, 4, 6, 1, 3, 5, 7]),
            _ => s.permute(scales[0], from_fn(|lane| (4 * side + lane % 4) as u32)),
        };
        sums[side] = s.mul_add(dots, scales, sums[side]);
    });
}
