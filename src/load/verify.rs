//! Reads the weights back from a device, and holds them against the source.

use super::{Weights, derive::Sources};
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
    let all = || placed.on_device.iter().chain(placed.in_ram());
    let longest_row = all().map(|weight| weight.row_bytes()).max().unwrap_or(0);
    let echo = backend.allocate_host(PIECE.max(longest_row).min(backend.capabilities().max_buffer))?;
    let sources = Sources::new(parts);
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
                if *held.host()?.read()? != *sources.rows(origin, run.rows.clone(), row_bytes)? {
                    let reason =
                        format!("it holds other bytes for tensor {:?} than {}", origin.name, parts[run.part].name);
                    return Err(Error::driver(&backend.capabilities().name, "loading", reason));
                }
            }
        }
    }
    Ok(())
}
