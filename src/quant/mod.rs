//! The number formats of weights: their layouts, and plain reference decoding.

mod float;
mod k;
mod legacy;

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
    /// 5 bits a weight, with a scale for every 32.
    Q5_0 = 6: 32 in 22, legacy::q5_0;
    /// 8 bits a weight, with a scale for every 32.
    Q8_0 = 8: 32 in 34, legacy::q8_0;
    /// 4 bits a weight, with a 6-bit scale and minimum for every 32.
    Q4_K = 12: 256 in 144, k::q4_k;
    /// 6 bits a weight, with an 8-bit scale for every 16.
    Q6_K = 14: 256 in 210, k::q6_k;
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

    pub(crate) fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.layout().ggml_id == id)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The half-precision number that starts at byte `at`.
fn half_at(block: &[u8], at: usize) -> f32 {
    half::f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}
