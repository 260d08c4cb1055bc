//! The header of one safetensors file.

use safetensors::{Dtype, tensor::Metadata};

use super::{Tensor, damaged, impostor, unsupported_type};
use crate::{DType, Error, Result, source::Part};

/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// Lists the tensors of `part`, the `index`th file of its model.
pub(super) fn read(part: &Part, index: usize) -> Result<Vec<Tensor>> {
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
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(unsupported_type(&part.name, &name, &format!("{other:?}"))),
        };
        let shape = info.shape.iter().rev().copied().collect();
        Ok(Tensor { name, dtype, shape, part: index, offset: info.data_offsets.0.saturating_add(8 + header_len) })
    });
    tensors.collect()
}
