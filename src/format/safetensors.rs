//! The header of one safetensors file.

use safetensors::{Dtype, tensor::Metadata};

use super::{Listed, damaged, listing::Element};
use crate::{DType, Error, Result, source::Part, source::impostor};

/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// The tensors of `part`, the `index`th file of its model.
pub(crate) fn list(part: &Part, index: usize) -> Result<Vec<Listed>> {
    if let Some(problem) = impostor::identify(&[]).filter(|_| part.len == Some(0)) {
        return Err(Error::invalid_model(&part.name, problem));
    }
    let mut length = [0; 8];
    part.read_exact_at(0, &mut length)?;
    let header_len = usize::from_le_bytes(length);
    if header_len > MAX_HEADER_BYTES {
        let problem = impostor::identify(&length).unwrap_or("this is not a safetensors file; download it again");
        return Err(Error::invalid_model(&part.name, problem));
    }
    let mut header = vec![0; header_len];
    part.read_exact_at(8, &mut header)?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(&part.name, error))?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let supported = match info.dtype {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            Dtype::F8_E4M3 => Some(DType::F8_E4M3),
            _ => None,
        };
        // Some take less than a byte, but any eight weights fill whole bytes.
        let element = Element { name: format!("{:?}", info.dtype), supported, block: Some((8, info.dtype.bitsize())) };
        let shape = info.shape.iter().rev().copied().collect();
        Listed { name, element, shape, part: index, offset: info.data_offsets.0.saturating_add(8 + header_len) }
    });
    Ok(tensors.collect())
}
