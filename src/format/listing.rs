//! Tensors as a header lists them, of types that vkinfer may lack.

use super::{Tensor, unsupported_type};
use crate::{DType, Result};

/// GGML's tensor types by number: the name, and the weights and bytes in a block.
#[rustfmt::skip]
const GGML_TYPES: &[(&str, usize, usize)] = &[
    ("F32", 1, 4), ("F16", 1, 2), ("Q4_0", 32, 18), ("Q4_1", 32, 20), ("Q4_2", 16, 10),
    ("Q4_3", 16, 12), ("Q5_0", 32, 22), ("Q5_1", 32, 24), ("Q8_0", 32, 34), ("Q8_1", 32, 36),
    ("Q2_K", 256, 84), ("Q3_K", 256, 110), ("Q4_K", 256, 144), ("Q5_K", 256, 176), ("Q6_K", 256, 210),
    ("Q8_K", 256, 292), ("IQ2_XXS", 256, 66), ("IQ2_XS", 256, 74), ("IQ3_XXS", 256, 98), ("IQ1_S", 256, 50),
    ("IQ4_NL", 32, 18), ("IQ3_S", 256, 110), ("IQ2_S", 256, 82), ("IQ4_XS", 256, 136), ("I8", 1, 1),
    ("I16", 1, 2), ("I32", 1, 4), ("I64", 1, 8), ("F64", 1, 8), ("IQ1_M", 256, 56),
    ("BF16", 1, 2), ("Q4_0_4_4", 32, 18), ("Q4_0_4_8", 32, 18), ("Q4_0_8_8", 32, 18), ("TQ1_0", 256, 54),
    ("TQ2_0", 256, 66), ("IQ4_NL_4_4", 32, 18), ("IQ4_NL_4_8", 32, 18), ("IQ4_NL_8_8", 32, 18), ("MXFP4", 32, 17),
    ("NVFP4", 64, 36), ("Q1_0", 128, 18), ("Q2_0", 64, 18), ("F8_E4M3", 1, 1),
];

pub(crate) struct Listed {
    pub name: String,
    pub element: Element,
    /// The length of a row comes first.
    pub shape: Vec<usize>,
    pub part: usize,
    pub offset: usize,
}

/// How a tensor stores its numbers.
pub(crate) struct Element {
    pub name: String,
    pub supported: Option<DType>,
    /// The weights and the bytes in a block, if they are known.
    pub block: Option<(usize, usize)>,
}

impl Element {
    pub(super) fn ggml(id: u32) -> Self {
        let known = GGML_TYPES.get(id as usize);
        Self {
            name: known.map_or_else(|| format!("number {id}"), |(name, ..)| name.to_string()),
            supported: DType::from_ggml_id(id),
            block: known.map(|&(_, weights, bytes)| (weights, bytes)),
        }
    }
}

impl Listed {
    pub(super) fn into_supported(self, file: &str) -> Result<Tensor> {
        let Self { name, element, shape, part, offset } = self;
        let dtype = element.supported.ok_or_else(|| unsupported_type(file, &name, &element.name))?;
        Ok(Tensor { name, dtype, shape, part, offset })
    }
}
