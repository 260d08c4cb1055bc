//! A short causal convolution. It costs too little to need a faster form than its definition.

use crate::{
    Result,
    backend::{Batch, Buffer},
};

/// `states` has one for each slot.
pub(super) fn convolve(
    x: &[f32],
    width: usize,
    taps: &[f32],
    states: &Buffer,
    batch: &Batch,
    out: &mut [f32],
) -> Result<()> {
    let length = taps.len() / width;
    let remembered = (length - 1) * width;
    let mut first = 0;
    for span in &batch.spans {
        let numbers = first..first + span.rows * width;
        first = numbers.end;
        let mut state = states.host()?.slice(4 * span.slot * remembered, 4 * remembered)?.write()?;
        let mut inputs = if span.position == 0 { vec![0.0; remembered] } else { bytemuck::pod_collect_to_vec(&state) };
        inputs.extend_from_slice(&x[numbers.clone()]);
        for (token, row) in out[numbers].chunks_mut(width).enumerate() {
            for (column, (out, taps)) in row.iter_mut().zip(taps.chunks(length)).enumerate() {
                *out = taps.iter().zip(token..).map(|(tap, row)| tap * inputs[row * width + column]).sum();
            }
        }
        state.copy_from_slice(bytemuck::cast_slice(&inputs[inputs.len() - remembered..]));
    }
    Ok(())
}
