//! Reads the weights back from a device, and holds them against the source.

use super::Weights;
use crate::{
    Error, Result,
    backend::{Shard, Transfer},
    plan::DevicePlacement,
    source::Part,
    units::MIB,
};

const PIECE: usize = 8 * MIB;

pub(crate) fn verify(placed: &DevicePlacement, weights: &Weights, parts: &[Part]) -> Result<()> {
    let backend = placed.backend();
    let all = || placed.on_device.iter().chain(&placed.on_host);
    let longest_row = all().map(|weight| weight.row_bytes()).max().unwrap_or(0);
    let echo = backend.allocate_host(PIECE.max(longest_row).min(backend.capabilities().max_buffer))?;
    let mut expected = Vec::new();
    for &weight in all() {
        let origin = placed.network.origin(weight);
        let row_bytes = weight.row_bytes();
        let step = echo.len() / row_bytes;
        for Shard { rows, buffer } in &weights[&weight.id] {
            for run in rows.clone().step_by(step).flat_map(|row| origin.runs_in(row..rows.end.min(row + step))) {
                let mut held = buffer.slice((run.rows.start - rows.start) * row_bytes, run.rows.len() * row_bytes)?;
                if held.is_pinned() {
                    backend.copy(&[Transfer::new(held.clone(), &echo)?])?.wait()?;
                    held = echo.slice(0, held.len())?;
                }
                expected.resize((run.rows.len() - 1) * origin.stride + row_bytes, 0);
                parts[run.part].read_exact_at(run.offset, &mut expected)?;
                if held.host()?.read()?.chunks(row_bytes).ne(expected.chunks(origin.stride).map(|it| &it[..row_bytes]))
                {
                    let reason =
                        format!("it holds other bytes for tensor {:?} than {}", origin.name, parts[run.part].name);
                    return Err(Error::driver(&backend.capabilities().name, "loading", reason));
                }
            }
        }
    }
    Ok(())
}
