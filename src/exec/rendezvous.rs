//! A barrier for the threads of one step, which any of them can call off.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result, threads};

/// A sleeping thread wakes tens of microseconds late, so one that has a core to itself spins this long.
const SPIN: Duration = Duration::from_millis(2);

pub(super) struct Rendezvous {
    guests: usize,
    /// At all meetings so far.
    arrivals: AtomicUsize,
    called_off: Mutex<bool>,
    changed: Condvar,
}

/// Calls the meetings off if it is dropped before it has finished.
pub(super) struct Guest<'a>(&'a Rendezvous);

impl Rendezvous {
    pub fn new(guests: usize) -> Self {
        Self { guests, arrivals: AtomicUsize::new(0), called_off: Mutex::new(false), changed: Condvar::new() }
    }

    pub fn guest(&self) -> Guest<'_> {
        Guest(self)
    }

    /// Returns once every guest has come to this meeting. They count up from zero.
    pub fn meet(&self, meeting: usize) -> Result<()> {
        let all = (meeting + 1) * self.guests;
        if self.arrivals.fetch_add(1, Ordering::AcqRel) + 1 == all {
            let _waiters_are_asleep = self.called_off.lock();
            self.changed.notify_all();
            return Ok(());
        }
        let start = Instant::now();
        let incomplete = || self.arrivals.load(Ordering::Acquire) < all;
        // Whoever waits here has an idle device, which needs no core even if it is a software one.
        while self.guests <= threads::cores() && incomplete() && start.elapsed() < SPIN {
            std::thread::yield_now();
        }
        let mut called_off = self.called_off.lock();
        self.changed.wait_while(&mut called_off, |called_off| !*called_off && incomplete());
        if *called_off { Err(Error::Cancelled) } else { Ok(()) }
    }
}

impl Guest<'_> {
    pub fn finish(self) {
        std::mem::forget(self);
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        *self.0.called_off.lock() = true;
        self.0.changed.notify_all();
    }
}
