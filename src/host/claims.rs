//! Who is using which bytes of one piece of host memory: threads, and work in flight on devices.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::{Error, Result};

/// Tells when some work on a device is done.
pub(crate) trait Fence: Send + Sync {
    /// Returns once the work is done, and the host can see what it wrote.
    fn wait(&self) -> Result<()>;
}

pub(super) enum Holder {
    Reader,
    Writer,
    /// Work that writes the bytes until its fence is signalled. Work that only reads needs no claim,
    /// since it changes nothing under a thread's slice.
    Device(Arc<dyn Fence>),
}

impl Holder {
    fn can_share_with(&self, other: &Self) -> bool {
        // A device's queue orders its work, so two pieces of work may name the same bytes.
        matches!((self, other), (Self::Reader, Self::Reader) | (Self::Device(_), Self::Device(_)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct ClaimId(u64);

struct Entry {
    id: ClaimId,
    addresses: Range<usize>,
    holder: Holder,
}

#[derive(Default)]
struct Table {
    entries: Vec<Entry>,
    next_id: u64,
}

#[derive(Default)]
pub(super) struct Claims(Mutex<Table>);

impl Claims {
    /// Waits for a device that is in the way. A thread in the way is an error, since it may be the caller.
    pub fn take(&self, addresses: Range<usize>, holder: Holder) -> Result<ClaimId> {
        let is_in_the_way = |entry: &&Entry| {
            let overlaps = entry.addresses.start < addresses.end && addresses.start < entry.addresses.end;
            overlaps && !holder.can_share_with(&entry.holder)
        };
        let mut table = self.0.lock();
        while let Some(entry) = table.entries.iter().find(is_in_the_way) {
            let Holder::Device(fence) = &entry.holder else {
                return Err(Error::invalid_input("these bytes of a host region are already borrowed"));
            };
            let fence = fence.clone();
            let finished = entry.id;
            // Other bytes of this memory stay usable during the wait.
            drop(table);
            fence.wait()?;
            self.release(finished);
            table = self.0.lock();
        }
        let id = ClaimId(table.next_id);
        table.next_id += 1;
        table.entries.push(Entry { id, addresses, holder });
        Ok(id)
    }

    /// A device's claim may be released twice: by a thread that waited for it, and by its owner.
    pub fn release(&self, id: ClaimId) {
        self.0.lock().entries.retain(|entry| entry.id != id);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[derive(Default)]
    struct Counted {
        waits: AtomicUsize,
        is_lost: bool,
    }

    impl Fence for Counted {
        fn wait(&self) -> Result<()> {
            self.waits.fetch_add(1, Relaxed);
            if self.is_lost { Err(Error::device_lost("the card", "running work")) } else { Ok(()) }
        }
    }

    #[test]
    fn a_thread_waits_once_for_each_piece_of_work_that_writes_its_bytes() {
        let claims = Claims::default();
        let fences = [(); 3].map(|()| Arc::new(Counted::default()));
        for (addresses, fence) in [0..10, 5..15, 15..20].into_iter().zip(&fences) {
            claims.take(addresses, Holder::Device(fence.clone())).unwrap();
        }
        for _ in 0..2 {
            claims.take(8..15, Holder::Reader).unwrap();
        }
        assert_eq!(fences.map(|fence| fence.waits.load(Relaxed)), [1, 1, 0]);
    }

    #[test]
    fn work_cannot_start_on_borrowed_bytes() {
        for thread in [Holder::Reader, Holder::Writer] {
            let claims = Claims::default();
            let start_work = || claims.take(9..20, Holder::Device(Arc::new(Counted::default())));
            let borrow = claims.take(0..10, thread).unwrap();
            assert!(start_work().is_err());
            claims.release(borrow);
            assert!(start_work().is_ok());
        }
    }

    #[test]
    fn the_results_of_failed_work_cannot_be_borrowed() {
        let claims = Claims::default();
        let work =
            claims.take(0..10, Holder::Device(Arc::new(Counted { is_lost: true, ..Counted::default() }))).unwrap();
        assert!(matches!(claims.take(0..1, Holder::Reader), Err(Error::DeviceLost { .. })));
        claims.release(work);
        assert!(claims.take(0..1, Holder::Writer).is_ok());
    }
}
