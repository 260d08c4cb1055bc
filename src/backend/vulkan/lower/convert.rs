//! Brings a product's input into the form that its kernel reads. A norm is applied on the way, and products
//! of one input share one conversion.

use super::Lowering;
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, parameters},
            variants::{MAX_VECTOR_TOKENS, MatrixFormat, Variant},
        },
    },
    graph::{Norm, Value},
};

/// Rows of f32.
#[derive(Clone)]
pub(super) struct Input {
    pub rows: Buffer,
    /// The value that they hold, unless they lie in a workspace.
    pub value: Option<Value>,
    /// What they go through first.
    pub norm: Option<Norm>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Singles,
    Halves { for_half_sums: bool },
    Bytes,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Conversion {
    value: Value,
    norm: Option<Norm>,
    form: Form,
}

/// An input, as a product's kernel gets it.
pub(super) struct Converted {
    /// The numbers, and then their scales or the gains of a norm.
    pub buffers: Vec<Buffer>,
    /// That of the gains, if the kernel is to apply a norm.
    pub vector_format: u32,
}

impl Lowering<'_> {
    pub(super) fn input(&self, value: Value, norm: Option<Norm>) -> Result<Input> {
        Ok(Input { rows: self.value(value)?, value: Some(value), norm })
    }

    pub(super) fn convert(&mut self, input: &Input, columns: usize, variant: Variant) -> Result<Converted> {
        let (gains, vector_format) = self.gains(input.norm)?;
        let form = match variant {
            Variant::IntegerVector { .. } | Variant::Integer(_) | Variant::Cooperative(MatrixFormat::Integer, _) => {
                Form::Bytes
            }
            Variant::Cooperative(format, _) => Form::Halves { for_half_sums: format == MatrixFormat::Half },
            // The mat-vec kernel norms as it reads, but does so again for every row. For a prompt once is cheaper.
            _ if input.norm.is_some() && self.tokens > MAX_VECTOR_TOKENS => Form::Singles,
            _ => return Ok(Converted { buffers: vec![input.rows.clone(), gains], vector_format }),
        };
        let rows = input.rows.len() / (4 * columns);
        let workspace = &self.layout.converted;
        let (shader, buffers) = match form {
            Form::Singles => ("rms_norm", vec![self.scratch(workspace)?.slice(0, input.rows.len())?; 2]),
            Form::Halves { .. } => {
                ("to_halves", self.divide(workspace, 2 * rows * columns.next_multiple_of(32), 4 * rows)?)
            }
            Form::Bytes => ("to_bytes", self.divide(workspace, rows * columns, rows * columns / 2)?),
        };
        let wanted = input.value.map(|value| Conversion { value, norm: input.norm, form });
        if wanted.is_none() || wanted != self.converted {
            let (kernel, groups) = self.per_row(shader, rows, columns);
            let kernel = kernel
                .with(Constant::VectorFormat, vector_format)
                .with(Constant::Operation, form == Form::Halves { for_half_sums: true });
            let parameters = parameters![rows, input.norm.map_or(0.0, |norm| norm.epsilon), 1f32];
            self.push(Dispatch::new(kernel, groups, parameters, vec![input.rows.clone(), gains], buffers.clone()));
            self.converted = wanted;
        }
        Ok(Converted { buffers, vector_format: 0 })
    }
}
