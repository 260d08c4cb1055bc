//! The vector operations in AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use super::{Kernel, Quants, Simd};

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(s: Avx2, kernel: impl Kernel) {
            kernel.run(s);
        }
        // SAFETY: `self` proves the instructions.
        unsafe { enabled(self, kernel) }
    }

    /// The sums of neighbouring products, in 16 bits each.
    #[inline(always)]
    fn pairs(self, quants: Quants, weights: __m256i, inputs: __m256i) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe {
            match quants {
                // The instruction's first factor is unsigned, so its signs go to the second.
                Quants::Signed => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)),
                Quants::Bits(_) => _mm256_maddubs_epi16(weights, inputs),
            }
        }
    }
}

#[inline(always)]
fn sixteen(bytes: &[u8]) -> __m128i {
    // SAFETY: every x86-64 has SSE2, and the slice has the 16 bytes that are read.
    unsafe { _mm_loadu_si128(bytes[..16].as_ptr().cast()) }
}

impl Simd for Avx2 {
    type Bytes = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], distance: usize) {
        // SAFETY: a prefetch never faults, whatever its address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(distance).cast()) }
    }

    #[inline(always)]
    fn bytes(self, bytes: &[u8]) -> __m256i {
        // SAFETY: `self` proves the instructions, and the slice has the 32 bytes that are read.
        unsafe { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
    }

    #[inline(always)]
    fn nibbles(self, bytes: &[u8]) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let twice = _mm256_broadcastsi128_si256(sixteen(bytes));
            self.move_bits(_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)), 0, 0, 4)
        }
    }

    #[inline(always)]
    fn repeat_word(self, word: u32) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_set1_epi32(word as i32) }
    }

    #[inline(always)]
    fn join_longs(self, [a, b, c, d]: [u64; 4]) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64) }
    }

    #[inline(always)]
    fn bit_masks(self, bits: u32) -> __m256i {
        const EACH: u64 = 0x0101_0101_0101_0101;
        let (sources, own_bit) =
            (self.join_longs([0, EACH, 2 * EACH, 3 * EACH]), self.join_longs([0x8040_2010_0804_0201; 4]));
        // SAFETY: `self` proves the instructions.
        unsafe {
            let copies = _mm256_shuffle_epi8(self.repeat_word(bits), sources);
            _mm256_cmpeq_epi8(_mm256_and_si256(copies, own_bit), own_bit)
        }
    }

    #[inline(always)]
    fn bit_pairs(self, bits: u64) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits as i64));
            let nibbles = _mm256_or_si256(bytes, _mm256_slli_epi32::<12>(bytes));
            self.move_bits(_mm256_or_si256(nibbles, _mm256_slli_epi32::<6>(nibbles)), 0, 0, 2)
        }
    }

    #[inline(always)]
    fn move_bits(self, bytes: __m256i, from: usize, to: usize, width: usize) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from < to { _mm256_sll_epi16(bytes, count) } else { _mm256_srl_epi16(bytes, count) };
            _mm256_and_si256(moved, _mm256_set1_epi8((((1 << width) - 1) << to) as i8))
        }
    }

    #[inline(always)]
    fn add_bytes(self, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_add_epi8(a, b) }
    }

    #[inline(always)]
    fn negate_where(self, bytes: __m256i, masks: __m256i) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_sub_epi8(_mm256_xor_si256(bytes, masks), masks) }
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], nibbles: __m256i) -> __m256i {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), nibbles) }
    }

    #[inline(always)]
    fn transpose(self, mut rows: [__m256i; 8]) -> [__m256i; 8] {
        // SAFETY: `self` proves the instructions.
        unsafe {
            for first in [0, 4] {
                let [a, b, c, d] = [rows[first], rows[first + 1], rows[first + 2], rows[first + 3]];
                let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
                let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
                rows[first] = _mm256_unpacklo_epi64(low[0], low[1]);
                rows[first + 1] = _mm256_unpackhi_epi64(low[0], low[1]);
                rows[first + 2] = _mm256_unpacklo_epi64(high[0], high[1]);
                rows[first + 3] = _mm256_unpackhi_epi64(high[0], high[1]);
            }
            for i in 0..4 {
                let (a, b) = (rows[i], rows[i + 4]);
                rows[i] = _mm256_permute2x128_si256::<0x20>(a, b);
                rows[i + 4] = _mm256_permute2x128_si256::<0x31>(a, b);
            }
            rows
        }
    }

    #[inline(always)]
    fn dot(self, quants: Quants, weights: &[__m256i], inputs: &[__m256i]) -> __m256 {
        // How many pairs of products fit in 16 bits.
        let chain = match quants {
            Quants::Signed => 1,
            Quants::Bits(bits) => 128 >> bits,
        };
        // SAFETY: `self` proves the instructions.
        unsafe {
            let (mut sums, mut pairs) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for i in 0..weights.len() {
                pairs = _mm256_add_epi16(pairs, self.pairs(quants, weights[i], inputs[i]));
                if (i + 1) % chain == 0 || i + 1 == weights.len() {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            _mm256_cvtepi32_ps(sums)
        }
    }

    #[inline(always)]
    fn four_dots(self, quants: Quants, w: [__m256i; 4], x: [__m256i; 4]) -> __m256 {
        let (a, b) = (self.pairs(quants, w[0], x[0]), self.pairs(quants, w[1], x[1]));
        let (c, d) = (self.pairs(quants, w[2], x[2]), self.pairs(quants, w[3], x[3]));
        // SAFETY: `self` proves the instructions.
        unsafe {
            let ones = _mm256_set1_epi16(1);
            // Sums stay in 16 bits for as long as they fit.
            _mm256_cvtepi32_ps(match quants {
                Quants::Bits(..=5) => {
                    _mm256_madd_epi16(_mm256_hadd_epi16(_mm256_hadd_epi16(a, b), _mm256_hadd_epi16(c, d)), ones)
                }
                Quants::Bits(6) => _mm256_hadd_epi32(
                    _mm256_madd_epi16(_mm256_hadd_epi16(a, b), ones),
                    _mm256_madd_epi16(_mm256_hadd_epi16(c, d), ones),
                ),
                Quants::Bits(_) | Quants::Signed => _mm256_hadd_epi32(
                    _mm256_hadd_epi32(_mm256_madd_epi16(a, ones), _mm256_madd_epi16(b, ones)),
                    _mm256_hadd_epi32(_mm256_madd_epi16(c, ones), _mm256_madd_epi16(d, ones)),
                ),
            })
        }
    }

    #[inline(always)]
    fn scales_and_minima(self, block: &[u8]) -> [__m256; 2] {
        let head = sixteen(block);
        // SAFETY: `self` proves the instructions.
        unsafe {
            // A word each: the early scales, the late scales, the early minima, the late minima.
            let low = _mm_srlv_epi32(_mm_shuffle_epi32::<0b11_10_11_01>(head), _mm_setr_epi32(0, 0, 0, 4));
            let high = _mm_srli_epi32::<2>(_mm_shuffle_epi32::<0b10_10_01_01>(head));
            let both = _mm_or_si128(
                _mm_and_si128(low, _mm_set1_epi64x(0x0f0f_0f0f_3f3f_3f3f)),
                _mm_and_si128(high, _mm_set1_epi64x(0x3030_3030_0000_0000)),
            );
            let minima = _mm_unpackhi_epi64(both, both);
            [_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(both)), _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(minima))]
        }
    }

    #[inline(always)]
    fn floats(self, floats: &[f32]) -> __m256 {
        // SAFETY: `self` proves the instructions, and the slice has the 8 numbers that are read.
        unsafe { _mm256_loadu_ps(floats[..8].as_ptr()) }
    }

    #[inline(always)]
    fn splat(self, number: f32) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_set1_ps(number) }
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }
    }

    #[inline(always)]
    fn widen_bytes(self, signed: u64) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(signed as i64))) }
    }

    #[inline(always)]
    fn widen_halves(self, bytes: &[u8]) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_cvtph_ps(sixteen(bytes)) }
    }

    #[inline(always)]
    fn widen_brains(self, bytes: &[u8]) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(sixteen(bytes)))) }
    }

    #[inline(always)]
    fn four_twice(self, floats: &[f32]) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_castsi256_ps(_mm256_broadcastsi128_si256(sixteen(bytemuck::cast_slice(floats)))) }
    }

    #[inline(always)]
    fn four_halves_twice(self, bits: [u16; 4]) -> __m256 {
        let [a, b, c, d] = bits.map(u16::cast_signed);
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_cvtph_ps(_mm_broadcastq_epi64(_mm_setr_epi16(a, b, c, d, 0, 0, 0, 0))) }
    }

    #[inline(always)]
    fn permute(self, floats: __m256, lanes: [u32; 8]) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_permutevar8x32_ps(floats, bytemuck::cast(lanes)) }
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn sum(self, floats: __m256) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(floats), _mm256_extractf128_ps::<1>(floats));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn lanes(self, floats: __m256) -> [f32; 8] {
        bytemuck::cast(floats)
    }
}
