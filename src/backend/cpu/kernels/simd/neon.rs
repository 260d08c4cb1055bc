//! The vector operations in NEON, on pairs of registers.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{Kernel, Quants, Simd};
use crate::quant::long_at;

type Bytes = [uint8x16_t; 2];
type Floats = [float32x4_t; 2];

/// The expression for each register of a pair.
macro_rules! both {
    ($i:ident => $value:expr) => {
        [
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
        ]
    };
}

/// With or without the dot product instruction of Armv8.2.
#[derive(Clone, Copy, Debug)]
pub(super) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }

    #[inline(never)]
    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "dotprod")]
        fn enabled(s: impl Simd, kernel: impl Kernel) {
            kernel.run(s);
        }
        if DOT {
            // SAFETY: `self` proves the instruction.
            unsafe { enabled(self, kernel) }
        } else {
            kernel.run(self)
        }
    }

    #[inline(always)]
    fn add_dot(self, sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: `self` proves the instructions.
        unsafe {
            if DOT {
                return signed_dot(sums, a, b);
            }
            vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
        }
    }

    /// In assembly, since the intrinsic is newer than the oldest compiler that we support.
    #[inline(always)]
    fn widen_four_halves(self, halves: uint16x4_t) -> float32x4_t {
        let floats;
        // SAFETY: `self` proves the instruction, which touches only its registers.
        unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
        floats
    }
}

/// In assembly, since the intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type Bytes = Bytes;
    type Floats = Floats;

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], distance: usize) {
        let address = bytes.as_ptr().addr().wrapping_add(distance);
        // SAFETY: a prefetch never faults, whatever its address.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> Bytes {
        // SAFETY: `self` proves the instructions, and each slice has the 16 bytes that are read.
        unsafe { [vld1q_u8(bytes[..16].as_ptr()), vld1q_u8(bytes[16..32].as_ptr())] }
    }

    #[inline(always)]
    fn nibbles(self, bytes: &[u8]) -> Bytes {
        // SAFETY: `self` proves the instructions, and the slice has the 16 bytes that are read.
        unsafe {
            let bytes = vld1q_u8(bytes[..16].as_ptr());
            [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)]
        }
    }

    #[inline(always)]
    fn repeat_word(self, word: u32) -> Bytes {
        // SAFETY: `self` proves the instructions.
        unsafe { [vreinterpretq_u8_u32(vdupq_n_u32(word)); 2] }
    }

    #[inline(always)]
    fn join_longs(self, [a, b, c, d]: [u64; 4]) -> Bytes {
        // SAFETY: `self` proves the instructions.
        unsafe { [vcombine_u8(vcreate_u8(a), vcreate_u8(b)), vcombine_u8(vcreate_u8(c), vcreate_u8(d))] }
    }

    #[inline(always)]
    fn bit_masks(self, bits: u32) -> Bytes {
        const EACH: u64 = 0x0101_0101_0101_0101;
        let (sources, own_bit) =
            (self.join_longs([0, EACH, 2 * EACH, 3 * EACH]), self.join_longs([0x8040_2010_0804_0201; 4]));
        let bits = self.repeat_word(bits);
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vtstq_u8(vqtbl1q_u8(bits[i], sources[i]), own_bit[i])) }
    }

    #[inline(always)]
    fn move_bits(self, bytes: Bytes, from: usize, to: usize, width: usize) -> Bytes {
        let (shift, mask) = (to as i8 - from as i8, ((1 << width) - 1) << to);
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vandq_u8(vshlq_u8(bytes[i], vdupq_n_s8(shift)), vdupq_n_u8(mask))) }
    }

    #[inline(always)]
    fn add_bytes(self, a: Bytes, b: Bytes) -> Bytes {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vaddq_u8(a[i], b[i])) }
    }

    #[inline(always)]
    fn negate_where(self, bytes: Bytes, masks: Bytes) -> Bytes {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vsubq_u8(veorq_u8(bytes[i], masks[i]), masks[i])) }
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], nibbles: Bytes) -> Bytes {
        // SAFETY: `self` proves the instructions, and the table has the 16 bytes that are read.
        unsafe { both!(i => vqtbl1q_u8(vld1q_u8(table.as_ptr().cast()), nibbles[i])) }
    }

    #[inline(always)]
    fn transpose(self, rows: [Bytes; 8]) -> [Bytes; 8] {
        let mut columns = rows;
        for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let quarter = &rows[4 * down..];
            // SAFETY: `self` proves the instructions.
            unsafe {
                let top = both!(i => vreinterpretq_u32_u8(quarter[i][across]));
                let bottom = both!(i => vreinterpretq_u32_u8(quarter[2 + i][across]));
                let (low, high) =
                    (both!(i => vzip1q_u32(top[i], bottom[i])), both!(i => vzip2q_u32(top[i], bottom[i])));
                for (i, [even, odd]) in [(0, low), (2, high)] {
                    columns[4 * across + i][down] = vreinterpretq_u8_u32(vzip1q_u32(even, odd));
                    columns[4 * across + i + 1][down] = vreinterpretq_u8_u32(vzip2q_u32(even, odd));
                }
            }
        }
        columns
    }

    #[inline(always)]
    fn dot(self, _: Quants, weights: &[Bytes], inputs: &[Bytes]) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let mut sums = [vdupq_n_s32(0); 2];
            for (w, x) in weights.iter().zip(inputs) {
                sums = both!(i => self.add_dot(sums[i], vreinterpretq_s8_u8(w[i]), vreinterpretq_s8_u8(x[i])));
            }
            both!(i => vcvtq_f32_s32(sums[i]))
        }
    }

    #[inline(always)]
    fn four_dots(self, _: Quants, weights: [Bytes; 4], inputs: [Bytes; 4]) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let mut sums = [[vdupq_n_s32(0); 2]; 4];
            for ((sums, w), x) in sums.iter_mut().zip(weights).zip(inputs) {
                *sums = both!(i => self.add_dot(sums[i], vreinterpretq_s8_u8(w[i]), vreinterpretq_s8_u8(x[i])));
            }
            let [a, b, c, d] = sums;
            both!(i => vcvtq_f32_s32(vpaddq_s32(vpaddq_s32(a[i], b[i]), vpaddq_s32(c[i], d[i]))))
        }
    }

    #[inline(always)]
    fn floats(self, floats: &[f32]) -> Floats {
        // SAFETY: `self` proves the instructions, and each slice has the 4 numbers that are read.
        unsafe { both!(i => vld1q_f32(floats[4 * i..][..4].as_ptr())) }
    }

    #[inline(always)]
    fn splat(self, number: f32) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { [vdupq_n_f32(number); 2] }
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { [self.widen_four_halves(vdup_n_u16(bits)); 2] }
    }

    #[inline(always)]
    fn widen_bytes(self, signed: u64) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let shorts = vmovl_s8(vcreate_s8(signed));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))), vcvtq_f32_s32(vmovl_high_s16(shorts))]
        }
    }

    #[inline(always)]
    fn widen_halves(self, bytes: &[u8]) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => self.widen_four_halves(vcreate_u16(long_at(bytes, 8 * i)))) }
    }

    #[inline(always)]
    fn widen_brains(self, bytes: &[u8]) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vreinterpretq_f32_u32(vshll_n_u16::<16>(vcreate_u16(long_at(bytes, 8 * i))))) }
    }

    #[inline(always)]
    fn four_twice(self, floats: &[f32]) -> Floats {
        // SAFETY: `self` proves the instructions, and the slice has the 4 numbers that are read.
        unsafe { [vld1q_f32(floats[..4].as_ptr()); 2] }
    }

    #[inline(always)]
    fn four_halves_twice(self, bits: [u16; 4]) -> Floats {
        // SAFETY: `self` proves the instructions, and the array has the 4 numbers that are read.
        unsafe { [self.widen_four_halves(vld1_u16(bits.as_ptr())); 2] }
    }

    #[inline(always)]
    fn permute(self, floats: Floats, lanes: [u32; 8]) -> Floats {
        let floats = self.lanes(floats);
        self.floats(&lanes.map(|lane| floats[lane as usize]))
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vaddq_f32(a[i], b[i])) }
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vmulq_f32(a[i], b[i])) }
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, sum: Floats) -> Floats {
        // SAFETY: `self` proves the instructions.
        unsafe { both!(i => vfmaq_f32(sum[i], a[i], b[i])) }
    }

    #[inline(always)]
    fn sum(self, floats: Floats) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe { vaddvq_f32(vaddq_f32(floats[0], floats[1])) }
    }

    #[inline(always)]
    fn lanes(self, floats: Floats) -> [f32; 8] {
        // SAFETY: two vectors of 4 numbers are laid out as 8 numbers are.
        unsafe { std::mem::transmute(floats) }
    }
}
