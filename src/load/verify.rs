//! Reads the weights back from a device, and holds them against the source.

use super::Weights;
use crate::{
    Error, Result,
    arch::Network,
    backend::{Backend, Transfer},
    source::Part,
    units::MIB,
};

const PIECE: usize = 8 * MIB;

pub(crate) fn verify(network: &Network, parts: &[Part], backend: &dyn Backend, weights: &Weights) -> Result<()> {
    let echo = backend.allocate_host(PIECE.min(backend.capabilities().max_buffer))?;
    let mut expected = vec![0; echo.len()];
    for (&id, shards) in weights {
        let origin = &network.origins[&id];
        let mut offset = origin.runs[0].offset;
        for shard in shards {
            for start in (0..shard.buffer.len()).step_by(echo.len()) {
                let len = echo.len().min(shard.buffer.len() - start);
                let mut copy = backend.copy(&[Transfer::new(shard.buffer.slice(start, len)?, &echo)?])?;
                parts[origin.runs[0].part].read_exact_at(offset, &mut expected[..len])?;
                copy.wait()?;
                if echo.host()?.read()?[..len] != expected[..len] {
                    return Err(Error::Driver {
                        device: backend.capabilities().name.clone(),
                        action: "loading".into(),
                        reason: format!(
                            "it holds other bytes for tensor {:?} than {}",
                            origin.name, parts[origin.runs[0].part].name
                        ),
                    });
                }
                offset += len;
            }
        }
    }
    Ok(())
}
