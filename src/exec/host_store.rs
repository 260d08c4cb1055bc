//! One device's part of the pages and snapshots that are kept in host memory.

use std::{collections::HashMap, io, ops::Range, sync::Arc};

use super::states::{States, copy_and_wait};
use crate::{
    Error, Result,
    backend::{Backend, Buffer},
    cache::{Key, Move, Unit},
    units::MIB,
};

/// Enough for a page of most models, in all of a device's layers.
const STAGING_BYTES: usize = 4 * MIB;

pub(super) struct HostStore {
    backend: Arc<dyn Backend>,
    states: Arc<States>,
    /// Allocated when it is first needed.
    staging: Option<Buffer>,
    stored: HashMap<Key, Vec<u8>>,
}

/// As much of a page or slot as the staging buffer holds.
struct Load {
    /// Of the whole page or slot.
    bytes: Range<usize>,
    /// Each range on the device, and its place in the staging buffer.
    pairs: Vec<(Buffer, Buffer)>,
}

impl HostStore {
    pub fn new(backend: Arc<dyn Backend>, states: Arc<States>) -> Self {
        Self { backend, states, staging: None, stored: HashMap::new() }
    }

    /// All of the device's work on its states must have been waited for.
    pub fn apply(&mut self, moves: &[Move]) -> Result<()> {
        for &change in moves {
            match change {
                Move::Save { from, key } => self.save(from, key)?,
                Move::Restore { key, to } => self.restore(key, to)?,
                Move::Forget(key) => drop(self.stored.remove(&key)),
                Move::ForgetAll => self.stored.clear(),
                Move::Checkpoint(slot) => self.copy(self.states.checkpoints(slot)?)?,
                Move::Rollback(slot) => {
                    self.copy(self.states.checkpoints(slot)?.into_iter().map(|(state, kept)| (kept, state)))?
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, unit: Unit, key: Key) -> Result<()> {
        let (staging, loads) = self.loads(unit)?;
        let bytes = loads.last().map_or(0, |load| load.bytes.end);
        let mut saved = Vec::new();
        saved
            .try_reserve_exact(bytes)
            .map_err(|_| Error::OutOfHostMemory { bytes, cause: io::ErrorKind::OutOfMemory.into() })?;
        for Load { bytes, pairs } in loads {
            self.copy(pairs)?;
            saved.extend_from_slice(&staging.host()?.read()?[..bytes.len()]);
        }
        self.stored.insert(key, saved);
        Ok(())
    }

    fn restore(&mut self, key: Key, unit: Unit) -> Result<()> {
        let (staging, loads) = self.loads(unit)?;
        // It is missing only after an earlier pass has failed, and then this one is abandoned too.
        let saved = self.stored.get(&key).ok_or(Error::Cancelled)?;
        for Load { bytes, pairs } in loads {
            staging.host()?.write()?[..bytes.len()].copy_from_slice(&saved[bytes]);
            self.copy(pairs.into_iter().map(|(on_device, staged)| (staged, on_device)))?;
        }
        Ok(())
    }

    /// The staging buffer, and the loads in which a page or slot goes through it.
    fn loads(&mut self, unit: Unit) -> Result<(Buffer, Vec<Load>)> {
        let room = STAGING_BYTES.min(self.backend.capabilities().max_buffer);
        let staging = self.staging.take().map_or_else(|| self.backend.allocate_host(room), Ok)?;
        self.staging = Some(staging.clone());
        let mut loads: Vec<Load> = Vec::new();
        let mut done = 0;
        for mut range in self.states.ranges(self.states.numbers(), unit)? {
            while !range.is_empty() {
                if done % room == 0 {
                    loads.push(Load { bytes: done..done, pairs: Vec::new() });
                }
                let len = range.len().min(room - done % room);
                let load = &mut loads[done / room];
                load.pairs.push((range.slice(0, len)?, staging.slice(done % room, len)?));
                done += len;
                load.bytes.end = done;
                range = range.slice(len, range.len() - len)?;
            }
        }
        Ok((staging, loads))
    }

    fn copy(&self, pairs: impl IntoIterator<Item = (Buffer, Buffer)>) -> Result<()> {
        copy_and_wait(&*self.backend, pairs)
    }
}
