//! Copies on the transfer queue. Loading makes thousands, so their command buffers are reused.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    commands::Commands,
    device::{Device, Queue},
};
use crate::{
    Result,
    backend::{Pending, Transfer},
};

#[derive(Clone, Default)]
pub(super) struct Copier {
    idle: Arc<Mutex<Vec<Commands>>>,
}

struct Copying {
    commands: Option<Commands>,
    _buffers: Vec<Transfer>,
    copier: Copier,
}

impl Copier {
    pub fn start(&self, device: &Arc<Device>, transfers: &[Transfer]) -> Result<Box<dyn Pending>> {
        let idle = self.idle.lock().pop();
        let mut commands = idle.map_or_else(|| Commands::new(device, Queue::Transfer), Ok)?;
        let host_writes = Vec::from_iter(transfers.iter().filter_map(|transfer| transfer.to.host().ok()).cloned());
        commands.record(|recorder| {
            recorder.copy(transfers)?;
            if !host_writes.is_empty() {
                recorder.publish_copies();
            }
            Ok(())
        })?;
        commands.submit(&host_writes, |_| usize::MAX)?;
        Ok(Box::new(Copying { commands: Some(commands), _buffers: transfers.to_vec(), copier: self.clone() }))
    }
}

impl Pending for Copying {
    fn wait(&mut self) -> Result<()> {
        if let Some(commands) = &mut self.commands {
            commands.clear()?;
            self.copier.idle.lock().extend(self.commands.take());
        }
        Ok(())
    }
}
