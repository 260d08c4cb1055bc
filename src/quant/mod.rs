//! The number formats of weights: their layouts, and plain reference decoding.

mod float;
pub(crate) mod grids;
mod iq;
mod k;
mod legacy;
pub(crate) mod microscaling;
mod random;
mod shader_tables;
pub(crate) mod ternary;

use std::fmt;

/// How a format stores one block of consecutive weights.
struct Layout {
    name: &'static str,
    ggml_id: u32,
    weights: usize,
    bytes: usize,
    /// Decodes any whole number of blocks.
    decode: fn(&[u8], &mut [f32]),
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident = $id:literal: $weights:literal in $bytes:literal, $decode:path;)+) => {
        /// The number format of a tensor, named as in GGUF.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types, reason = "users know these names from their file names")]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $name,)+
        }

        impl DType {
            /// Every supported format.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            fn layout(self) -> &'static Layout {
                match self {
                    $(Self::$name => &Layout {
                        name: stringify!($name),
                        ggml_id: $id,
                        weights: $weights,
                        bytes: $bytes,
                        decode: |bytes, weights| {
                            let blocks = bytes.as_chunks::<$bytes>().0;
                            for (block, out) in blocks.iter().zip(weights.as_chunks_mut::<$weights>().0) {
                                $decode(block, out);
                            }
                        },
                    },)+
                }
            }
        }
    };
}

formats! {
    /// IEEE single precision.
    F32 = 0: 1 in 4, float::single;
    /// IEEE half precision.
    F16 = 1: 1 in 2, float::half;
    /// The upper half of a single.
    BF16 = 30: 1 in 2, float::brain;
    /// 4 bits a weight, with a scale for every 32.
    Q4_0 = 2: 32 in 18, legacy::q4_0;
    /// 4 bits a weight, with a scale and a minimum for every 32.
    Q4_1 = 3: 32 in 20, legacy::q4_1;
    /// 5 bits a weight, with a scale for every 32.
    Q5_0 = 6: 32 in 22, legacy::q5_0;
    /// 5 bits a weight, with a scale and a minimum for every 32.
    Q5_1 = 7: 32 in 24, legacy::q5_1;
    /// 8 bits a weight, with a scale for every 32.
    Q8_0 = 8: 32 in 34, legacy::q8_0;
    /// 2 bits a weight, with a 4-bit scale and minimum for every 16.
    Q2_K = 10: 256 in 84, k::q2_k;
    /// 3 bits a weight, with a 6-bit scale for every 16.
    Q3_K = 11: 256 in 110, k::q3_k;
    /// 4 bits a weight, with a 6-bit scale and minimum for every 32.
    Q4_K = 12: 256 in 144, k::q4_k;
    /// 5 bits a weight, with a 6-bit scale and minimum for every 32.
    Q5_K = 13: 256 in 176, k::q5_k;
    /// 6 bits a weight, with an 8-bit scale for every 16.
    Q6_K = 14: 256 in 210, k::q6_k;
    /// One of 16 unevenly spaced levels a weight, with a scale for every 32.
    IQ4_NL = 20: 32 in 18, iq::iq4_nl;
    /// The levels of `IQ4_NL`, with a 6-bit scale for every 32.
    IQ4_XS = 23: 256 in 136, iq::iq4_xs;
    /// One of 512 points for every 4 weights: 3.44 bits a weight.
    IQ3_S = 21: 256 in 110, iq::iq3_s;
    /// One of 256 points for every 4 weights: 3.06 bits a weight.
    IQ3_XXS = 18: 256 in 98, iq::iq3_xxs;
    /// One of 1,024 points for every 8 weights: 2.56 bits a weight.
    IQ2_S = 22: 256 in 82, iq::iq2_s;
    /// One of 512 points for every 8 weights: 2.31 bits a weight.
    IQ2_XS = 17: 256 in 74, iq::iq2_xs;
    /// One of 256 points for every 8 weights: 2.06 bits a weight.
    IQ2_XXS = 16: 256 in 66, iq::iq2_xxs;
    /// One of 2,048 ternary points for every 8 weights: 1.56 bits a weight.
    IQ1_S = 19: 256 in 50, iq::iq1_s;
    /// The points of `IQ1_S`, with finer scales: 1.75 bits a weight.
    IQ1_M = 29: 256 in 56, iq::iq1_m;
    /// A 4-bit float a weight, with a power of two for every 32.
    MXFP4 = 39: 32 in 17, microscaling::mxfp4;
    /// A 4-bit float a weight, with an 8-bit float as the scale of every 16.
    NVFP4 = 40: 64 in 36, microscaling::nvfp4;
    /// -1, 0 or 1 a weight, five to a byte, with a scale for every 256.
    TQ1_0 = 34: 256 in 54, ternary::tq1_0;
    /// -1, 0 or 1 a weight, four to a byte, with a scale for every 256.
    TQ2_0 = 35: 256 in 66, ternary::tq2_0;
    /// A sign a weight, with a scale for every 128.
    Q1_0 = 41: 128 in 18, ternary::q1_0;
    /// -1, 0, 1 or 2 a weight, with a scale for every 64.
    Q2_0 = 42: 64 in 18, ternary::q2_0;
    /// An 8-bit float with 4 bits of exponent. It reaches 448, and has no infinity.
    F8_E4M3 = 43: 1 in 1, float::eight_bits;
}

impl DType {
    /// The name, such as `Q4_K`.
    pub fn name(self) -> &'static str {
        self.layout().name
    }

    /// Weights in a block. A row holds whole blocks.
    pub fn block_weights(self) -> usize {
        self.layout().weights
    }

    /// Bytes that `weights` weights take, a multiple of [`block_weights`](Self::block_weights).
    pub fn bytes(self, weights: usize) -> usize {
        weights / self.layout().weights * self.layout().bytes
    }

    /// Decodes as many whole blocks as both slices hold.
    pub fn decode(self, bytes: &[u8], weights: &mut [f32]) {
        (self.layout().decode)(bytes, weights);
    }

    pub(crate) fn is_float(self) -> bool {
        self.block_weights() == 1
    }

    /// Whether gains, biases and other vectors may have this format.
    pub(crate) fn suits_vectors(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether it has a scale for every 16 weights, and not one for every 32.
    pub(crate) fn has_fine_scales(self) -> bool {
        shader_tables::has_fine_scales(self.name())
    }

    /// The shared memory that a kernel gives to this format's table.
    pub(crate) fn table_bytes(self) -> usize {
        shader_tables::table(self.name()).map_or(0, |(words, _)| 4 * words)
    }

    pub(crate) fn ggml_id(self) -> u32 {
        self.layout().ggml_id
    }

    pub(crate) fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.ggml_id() == id)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The half-precision number that starts at byte `at`.
fn half_at(block: &[u8], at: usize) -> f32 {
    half::f16::from_bits(short_at(block, at)).to_f32()
}

#[inline]
pub(crate) fn short_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes_at(block, at))
}

#[inline]
pub(crate) fn word_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes_at(block, at))
}

#[inline]
pub(crate) fn long_at(block: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes_at(block, at))
}

#[inline]
fn bytes_at<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[at..at + N]);
    bytes
}
