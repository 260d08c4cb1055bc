//! The threads that share a step.
//!
//! A step is hundreds of operations of some microseconds each, and waking a thread takes longer than
//! that. So the threads keep looking for work while a step lasts, and sleep between steps.

use std::{
    hint,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rayon::{ThreadPool, Yield};

use crate::threads;

/// A thread without work offers its core to others after this long.
const SPINNING: Duration = Duration::from_micros(50);
/// And stops looking after this long. It may have begun to look while it waited inside some work,
/// which cannot end until it stops.
const LOOKING: Duration = Duration::from_micros(500);

/// Numbers in a share of a cheap operation. Fewer are not worth handing over.
const CHEAP_SHARE: usize = 16_384;

#[derive(Debug)]
pub(super) struct Workers {
    threads: usize,
    /// Started by the first step. Without one, the caller does all the work.
    pool: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { threads: threads.max(1), pool: OnceLock::new() })
    }

    /// One thread for each processor that this process may use, shared by all who ask.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Workers>> = LazyLock::new(|| Workers::new(threads::cores()));
        SHARED.clone()
    }

    /// Runs `step` with the threads standing by. Any number of steps may run at once.
    pub fn run<T: Send>(&self, step: impl FnOnce(Team) -> T + Send) -> T {
        let Some(pool) = self.pool.get_or_init(|| threads::pool("cpu", self.threads)) else {
            return step(Team::ALONE);
        };
        pool.install(|| {
            let (leader, running) = (rayon::current_thread_index(), Arc::new(AtomicBool::new(true)));
            let seen = running.clone();
            rayon::spawn_broadcast(move |helper| {
                if Some(helper.index()) != leader {
                    stand_by(&seen);
                }
            });
            let result = step(Team { threads: pool.current_num_threads() });
            running.store(false, Ordering::Relaxed);
            result
        })
    }
}

fn stand_by(running: &AtomicBool) {
    let mut worked = Instant::now();
    while running.load(Ordering::Relaxed) {
        if rayon::yield_now() == Some(Yield::Executed) {
            worked = Instant::now();
        }
        match worked.elapsed() {
            idle if idle < SPINNING => hint::spin_loop(),
            idle if idle < LOOKING => thread::yield_now(),
            _ => break,
        }
    }
}

/// The threads, as a running step sees them.
#[derive(Clone, Copy)]
pub(super) struct Team {
    pub threads: usize,
}

impl Team {
    pub const ALONE: Self = Self { threads: 1 };

    /// Runs `work` on each of about `count` items. A thread takes the next when it is free, so one
    /// that is slow, or never comes, holds nobody up.
    pub fn each<I>(self, count: usize, items: impl Iterator<Item = I> + Send, work: impl Fn(I) + Sync) {
        let (items, busy) = (Mutex::new(items.fuse()), AtomicUsize::new(0));
        fan_out(self.threads.min(count), &|| {
            busy.fetch_add(1, Ordering::Relaxed);
            std::iter::from_fn(|| items.lock().next()).for_each(&work);
            // Rayon would sleep while the others finish their last items, and wake late.
            if busy.fetch_sub(1, Ordering::Relaxed) > 1 {
                let start = Instant::now();
                while busy.load(Ordering::Relaxed) > 0 && start.elapsed() < LOOKING {
                    hint::spin_loop();
                }
            }
        });
    }

    /// Runs a cheap operation on each row of `out`, with its index.
    pub fn each_row(self, out: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let rows = CHEAP_SHARE.div_ceil(width);
        let shares = out.chunks_mut(rows * width).enumerate();
        self.each(shares.len(), shares, |(share, out)| {
            (share * rows..).zip(out.chunks_mut(width)).for_each(|(index, row)| work(index, row));
        });
    }
}

fn fan_out(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 {
        return work();
    }
    rayon::join(|| fan_out(threads / 2, work), || fan_out(threads.div_ceil(2), work));
}
