//! The vector operations that the kernels are written in, and the choice of an instruction set.
//!
//! A kernel is compiled for an instruction set by being inlined into one function that enables it.
//! So everything on the way is `#[inline(always)]`, and no vector operation is inside a closure.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "vector instructions")]
mod avx2;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code, reason = "vector instructions")]
mod neon;
mod portable;

use crate::quant::word_at;

/// The range of a format's quants, which decides how cheaply they can be multiplied.
#[derive(Clone, Copy)]
pub(super) enum Quants {
    Signed,
    /// Unsigned, of this many bits, and at most 7.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only AVX2 gains from narrow quants"))]
    Bits(usize),
}

/// An instruction set. A value is proof that the processor has it.
///
/// Operations on a slice take as many leading elements as they need.
pub(super) trait Simd: Copy {
    /// 32 bytes.
    type Bytes: Copy;
    /// 8 of `f32`.
    type Floats: Copy;

    /// Asks for the cache line `distance` bytes after the start of `bytes`, wherever that is.
    fn prefetch(self, bytes: &[u8], distance: usize);

    fn bytes(self, bytes: &[u8]) -> Self::Bytes;
    /// The low nibbles of 16 bytes, and then the high ones.
    fn nibbles(self, bytes: &[u8]) -> Self::Bytes;
    fn repeat_word(self, word: u32) -> Self::Bytes;
    fn join_longs(self, longs: [u64; 4]) -> Self::Bytes;
    /// 255 for each bit that is set, and 0 for the others.
    fn bit_masks(self, bits: u32) -> Self::Bytes;
    /// In each byte, moves `width` bits from bit `from` to bit `to`, and clears the rest.
    fn move_bits(self, bytes: Self::Bytes, from: usize, to: usize, width: usize) -> Self::Bytes;
    /// Wraps around.
    fn add_bytes(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    fn negate_where(self, bytes: Self::Bytes, masks: Self::Bytes) -> Self::Bytes;
    fn look_up(self, table: &[i8; 16], nibbles: Self::Bytes) -> Self::Bytes;
    /// As a square of 4-byte words.
    fn transpose(self, rows: [Self::Bytes; 8]) -> [Self::Bytes; 8];
    /// Lane `i` is the exact sum of the products of bytes `4i..4i + 4`, over up to 8 pairs of
    /// vectors. Inputs are signed, and never -128.
    fn dot(self, quants: Quants, weights: &[Self::Bytes], inputs: &[Self::Bytes]) -> Self::Floats;
    /// Lane `i` is the exact dot product of the first halves of pair `i`, and lane `4 + i` that of
    /// the second halves.
    fn four_dots(self, quants: Quants, weights: [Self::Bytes; 4], inputs: [Self::Bytes; 4]) -> Self::Floats;

    /// Each pair of bits in a byte of its own.
    #[inline(always)]
    fn bit_pairs(self, bits: u64) -> Self::Bytes {
        let mut words = [0u32; 8];
        for (word, byte) in words.iter_mut().zip(bits.to_le_bytes()) {
            let nibbles = u32::from(byte) | u32::from(byte) << 12;
            *word = (nibbles | nibbles << 6) & 0x0303_0303;
        }
        self.bytes(bytemuck::bytes_of(&words))
    }

    /// The 6-bit scales and minima in the first 16 bytes of a block of Q4_K or Q5_K.
    #[inline(always)]
    fn scales_and_minima(self, block: &[u8]) -> [Self::Floats; 2] {
        let unpack = |early: u32, nibbles: u32| {
            u64::from(early & 0x3f3f_3f3f) | u64::from(nibbles & 0x0f0f_0f0f | early >> 2 & 0x3030_3030) << 32
        };
        let (scales, minima, nibbles) = (word_at(block, 4), word_at(block, 8), word_at(block, 12));
        [self.widen_bytes(unpack(scales, nibbles)), self.widen_bytes(unpack(minima, nibbles >> 4))]
    }

    fn floats(self, floats: &[f32]) -> Self::Floats;
    fn splat(self, number: f32) -> Self::Floats;
    fn splat_half(self, bits: u16) -> Self::Floats;
    fn widen_bytes(self, signed: u64) -> Self::Floats;
    fn widen_halves(self, bytes: &[u8]) -> Self::Floats;
    fn widen_brains(self, bytes: &[u8]) -> Self::Floats;
    fn four_twice(self, floats: &[f32]) -> Self::Floats;
    fn four_halves_twice(self, bits: [u16; 4]) -> Self::Floats;
    fn permute(self, floats: Self::Floats, lanes: [u32; 8]) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;
    fn sum(self, floats: Self::Floats) -> f32;
    fn lanes(self, floats: Self::Floats) -> [f32; 8];
}

/// Work that can be compiled for any instruction set.
pub(super) trait Kernel {
    fn run<S: Simd>(self, s: S);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa(Choice);

#[derive(Clone, Copy, Debug)]
enum Choice {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true>),
}

impl Isa {
    /// From the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        let choices = [
            Some(Choice::Portable),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Choice::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Choice::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Choice::NeonDot),
        ];
        choices.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Choice::Portable))
    }

    pub(super) fn run(self, kernel: impl Kernel) {
        match self.0 {
            Choice::Portable => portable::Portable.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2(s) => s.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Choice::Neon(s) => s.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Choice::NeonDot(s) => s.run(kernel),
        }
    }
}
