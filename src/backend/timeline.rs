//! Work that a device is given all at once, though the host and the bus have parts in it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Batch, BatchProgram, Transfer};
use crate::Result;

/// One device's means to wait for the host, and for its own copies, without being fed piece by piece.
pub trait Timeline: Send {
    /// Returns when all of `work` is done. `host` is told which [`Work::CallHost`] the device has reached, counting
    /// from zero. It must give the device no work.
    ///
    /// If `host` fails or panics, the device goes on with whatever its inputs hold, so that nothing is left waiting.
    fn run(&mut self, work: Vec<Work<'_>>, host: &mut dyn FnMut(usize) -> Result<()>) -> Result<()>;

    /// To be held while the host waits for another device in a call. Two such runs could otherwise stand behind each
    /// other, in a different order on each device.
    fn turn(&self) -> Arc<Mutex<()>>;
}

pub enum Work<'a> {
    Run(Job<'a>),
    /// The host can start once all earlier work is done. The device goes on.
    CallHost,
    /// Later work waits until the host has answered the last call.
    AwaitHost,
}

/// One step of a program, and what must be in place for it.
pub struct Job<'a> {
    pub program: &'a mut dyn BatchProgram,
    pub batch: &'a Batch,
    /// Copies that are made in order with the programs.
    pub copies: Vec<Transfer>,
    pub upload: Option<Upload>,
}

/// Copies that cross the bus while earlier programs run.
pub struct Upload {
    /// Which of two buffers they fill. They wait for the last program that read it.
    pub stream: usize,
    pub transfers: Vec<Transfer>,
}
