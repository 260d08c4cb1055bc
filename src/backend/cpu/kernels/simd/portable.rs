//! The vector operations as plain loops, for the compiler to vectorise as it can.
//!
//! The long ones stay out of line: a copy in every kernel would take more time to build than it saves.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Kernel, Quants, Simd};
use crate::quant::short_at;

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Portable {
    #[inline(never)]
    pub fn run(self, kernel: impl Kernel) {
        kernel.run(self);
    }
}

impl Simd for Portable {
    type Bytes = [u8; 32];
    type Floats = [f32; 8];

    fn prefetch(self, _: &[u8], _: usize) {}

    fn bytes(self, bytes: &[u8]) -> [u8; 32] {
        let bytes = &bytes[..32];
        from_fn(|i| bytes[i])
    }

    fn nibbles(self, bytes: &[u8]) -> [u8; 32] {
        let bytes = &bytes[..16];
        bytemuck::cast::<[[u8; 16]; 2], _>([from_fn(|i| bytes[i] & 15), from_fn(|i| bytes[i] >> 4)])
    }

    fn repeat_word(self, word: u32) -> [u8; 32] {
        bytemuck::cast([word.to_le_bytes(); 8])
    }

    fn join_longs(self, longs: [u64; 4]) -> [u8; 32] {
        bytemuck::cast(longs.map(u64::to_le_bytes))
    }

    #[inline(never)]
    fn bit_masks(self, bits: u32) -> [u8; 32] {
        let copies = self.join_longs(bits.to_le_bytes().map(|byte| u64::from_le_bytes([byte; 8])));
        from_fn(|i| if copies[i] & 1 << (i % 8) == 0 { 0 } else { 255 })
    }

    fn move_bits(self, bytes: [u8; 32], from: usize, to: usize, width: usize) -> [u8; 32] {
        from_fn(|i| (bytes[i] >> from & ((1 << width) - 1)) << to)
    }

    fn add_bytes(self, a: [u8; 32], b: [u8; 32]) -> [u8; 32] {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    fn negate_where(self, bytes: [u8; 32], masks: [u8; 32]) -> [u8; 32] {
        from_fn(|i| (bytes[i] ^ masks[i]).wrapping_sub(masks[i]))
    }

    #[inline(never)]
    fn look_up(self, table: &[i8; 16], nibbles: [u8; 32]) -> [u8; 32] {
        from_fn(|i| table[usize::from(nibbles[i] & 15)] as u8)
    }

    #[inline(never)]
    fn transpose(self, rows: [[u8; 32]; 8]) -> [[u8; 32]; 8] {
        let words: [[u32; 8]; 8] = bytemuck::cast(rows);
        bytemuck::cast::<[[u32; 8]; 8], _>(from_fn(|row| from_fn(|column| words[column][row])))
    }

    #[inline(never)]
    fn dot(self, _: Quants, weights: &[[u8; 32]], inputs: &[[u8; 32]]) -> [f32; 8] {
        // The low and the high byte of each short, which needs no shuffles.
        let (low, high) = (|short: i16| short << 8 >> 8, |short: i16| short >> 8);
        let mut sums = [0; 8];
        for (&weights, &inputs) in weights.iter().zip(inputs) {
            let [w, x]: [[i16; 16]; 2] = bytemuck::cast([weights, inputs]);
            let pairs: [i16; 16] = from_fn(|i| low(w[i]) * low(x[i]) + high(w[i]) * high(x[i]));
            let words: [i32; 8] = bytemuck::cast(pairs);
            sums = from_fn(|i| sums[i] + (words[i] << 16 >> 16) + (words[i] >> 16));
        }
        sums.map(|sum: i32| sum as f32)
    }

    #[inline(never)]
    fn four_dots(self, _: Quants, weights: [[u8; 32]; 4], inputs: [[u8; 32]; 4]) -> [f32; 8] {
        from_fn(|i| {
            let [w, x] = [&weights, &inputs].map(|vectors| &vectors[i % 4][i / 4 * 16..][..16]);
            w.iter().zip(x).map(|(&w, &x)| i32::from(w as i8) * i32::from(x as i8)).sum::<i32>() as f32
        })
    }

    fn floats(self, floats: &[f32]) -> [f32; 8] {
        let floats = &floats[..8];
        from_fn(|i| floats[i])
    }

    fn splat(self, number: f32) -> [f32; 8] {
        [number; 8]
    }

    #[inline(never)]
    fn splat_half(self, bits: u16) -> [f32; 8] {
        [f16::from_bits(bits).to_f32(); 8]
    }

    fn widen_bytes(self, signed: u64) -> [f32; 8] {
        signed.to_le_bytes().map(|byte| f32::from(byte as i8))
    }

    #[inline(never)]
    fn widen_halves(self, bytes: &[u8]) -> [f32; 8] {
        from_fn(|i| f16::from_bits(short_at(bytes, 2 * i)).to_f32())
    }

    #[inline(never)]
    fn widen_brains(self, bytes: &[u8]) -> [f32; 8] {
        from_fn(|i| bf16::from_bits(short_at(bytes, 2 * i)).to_f32())
    }

    fn four_twice(self, floats: &[f32]) -> [f32; 8] {
        from_fn(|i| floats[i % 4])
    }

    #[inline(never)]
    fn four_halves_twice(self, bits: [u16; 4]) -> [f32; 8] {
        self.four_twice(&bits.map(|bits| f16::from_bits(bits).to_f32()))
    }

    fn permute(self, floats: [f32; 8], lanes: [u32; 8]) -> [f32; 8] {
        lanes.map(|lane| floats[lane as usize])
    }

    fn add(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        from_fn(|i| a[i] + b[i])
    }

    fn mul(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
        from_fn(|i| a[i] * b[i])
    }

    /// Not fused, which would be a call where the processor lacks the instruction.
    fn mul_add(self, a: [f32; 8], b: [f32; 8], sum: [f32; 8]) -> [f32; 8] {
        from_fn(|i| a[i] * b[i] + sum[i])
    }

    fn sum(self, floats: [f32; 8]) -> f32 {
        (0..4).map(|i| floats[i] + floats[i + 4]).sum()
    }

    fn lanes(self, floats: [f32; 8]) -> [f32; 8] {
        floats
    }
}
