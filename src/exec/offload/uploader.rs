//! Copies weights from host memory to a device: straight if they are pinned, and else through a
//! small ring of the device's own host memory.

use std::sync::Arc;

use crate::{
    Result,
    backend::{Backend, Buffer, Pending, Transfer},
    threads,
    units::MIB,
};

const BOUNCE_BYTES: usize = 4 * MIB;
const BOUNCES: usize = 3;
/// What one thread copies at a time.
const PIECE: usize = MIB / 2;

pub(super) struct Uploader {
    backend: Arc<dyn Backend>,
    in_flight: Vec<Box<dyn Pending>>,
    /// The oldest first, each with the copy that last read it. Allocated when first needed.
    bounces: Vec<(Buffer, Box<dyn Pending>)>,
    /// Bytes so far.
    pub carried: usize,
}

impl Uploader {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, in_flight: Vec::new(), bounces: Vec::new(), carried: 0 }
    }

    /// Starts the copies. No work that is still running may use their destinations.
    pub fn send(&mut self, transfers: &[Transfer]) -> Result<()> {
        self.carried += transfers.iter().map(|it| it.from.len()).sum::<usize>();
        let (pinned, unpinned): (Vec<_>, Vec<_>) = transfers.iter().cloned().partition(|it| it.from.is_pinned());
        self.send_within_device(&pinned)?;
        let mut load = Vec::new();
        let mut room = self.bounce_bytes();
        for Transfer { from, to } in &unpinned {
            let mut done = 0;
            while done < from.len() {
                let len = room.min(from.len() - done);
                load.push((from.slice(done, len)?, to.slice(done, len)?));
                (done, room) = (done + len, room - len);
                if room == 0 {
                    self.bounce(std::mem::take(&mut load))?;
                    room = self.bounce_bytes();
                }
            }
        }
        if load.is_empty() { Ok(()) } else { self.bounce(load) }
    }

    /// The same for copies that the device can make alone. They do not count as carried.
    pub fn send_within_device(&mut self, transfers: &[Transfer]) -> Result<()> {
        if !transfers.is_empty() {
            self.in_flight.push(self.backend.copy(transfers)?);
        }
        Ok(())
    }

    /// Waits for every copy.
    pub fn finish(&mut self) -> Result<()> {
        self.in_flight.drain(..).try_for_each(|mut copy| copy.wait())?;
        self.bounces.iter_mut().try_for_each(|(_, copy)| copy.wait())
    }

    fn bounce_bytes(&self) -> usize {
        BOUNCE_BYTES.min(self.backend.capabilities().max_buffer)
    }

    fn bounce(&mut self, load: Vec<(Buffer, Buffer)>) -> Result<()> {
        let bounce = if self.bounces.len() < BOUNCES {
            self.backend.allocate_host(self.bounce_bytes())?
        } else {
            let (bounce, mut copy) = self.bounces.remove(0);
            copy.wait().map(|()| bounce)?
        };
        let mut transfers = Vec::new();
        let mut used = 0;
        for (from, to) in load {
            let staged = bounce.slice(used, from.len())?;
            used += from.len();
            let source = from.host()?.read()?;
            let mut target = staged.host()?.write()?;
            threads::share_out(target.chunks_mut(PIECE).zip(source.chunks(PIECE)), |(to, from)| {
                to.copy_from_slice(from)
            });
            transfers.push(Transfer::new(staged, &to)?);
        }
        self.bounces.push((bounce, self.backend.copy(&transfers)?));
        Ok(())
    }
}
