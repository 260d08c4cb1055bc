//! Threads that may fail to start: some that wait on a disk or a driver, and a pool that computes.

use std::{panic, sync::LazyLock, thread};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

use crate::{Error, Result};

/// The processors that this process may use.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Whether this many threads can spin, and leave as many cores to whatever they wait for.
pub(crate) fn may_spin(threads: usize) -> bool {
    2 * threads <= cores()
}

/// `None` where the caller should work alone. Rayon's global pool would panic if its threads cannot start.
pub(crate) fn pool(name: &'static str, threads: usize) -> Option<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(move |i| format!("vkinfer-{name}-{i}"));
    let pool = (threads > 1).then(|| builder.build())?;
    pool.inspect_err(|error| tracing::warn!("working on one thread, since no more can start: {error}")).ok()
}

/// Runs `work` on every item, on a thread for each core.
pub(crate) fn share_out<I: Send, T: Send>(items: impl IntoIterator<Item = I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| pool("work", cores()));
    let items = Vec::from_iter(items);
    match (items.len() > 1).then(|| POOL.as_ref()).flatten() {
        Some(pool) => pool.install(|| items.into_par_iter().map(&work).collect()),
        None => items.into_iter().map(work).collect(),
    }
}

/// Runs `work` on every item at once, the first on this thread. Of several errors, one that is not `Cancelled` is returned.
pub(crate) fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<Result<T>> = thread::scope(|scope| {
        let mut items = items.into_iter();
        let first = items.next();
        let threads: Vec<_> = items.map(|item| spawn(scope, || work(item))).collect();
        first.map(&work).into_iter().chain(threads.into_iter().map(|thread| join(thread?))).collect()
    });
    all_or_cause(results)
}

/// Like [`each`], on threads that last, for work that comes many times a second.
pub(crate) struct Crew(Option<ThreadPool>);

impl Crew {
    /// For so many items, of which the caller takes the first.
    pub fn new(name: &'static str, items: usize) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().thread_name(move |i| format!("vkinfer-{name}-{i}"));
        let pool = (items > 1).then(|| builder.num_threads(items - 1).build()).transpose();
        pool.map(Self).map_err(|error| Error::io("a new thread", std::io::Error::other(error)))
    }

    pub fn each<I: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I) -> Result<()> + Sync,
    ) -> Result<()> {
        let items = Vec::from_iter(items.into_iter().map(|item| Mutex::new(Some(item))));
        let results = Mutex::new(Vec::new());
        let run = |index: usize| {
            let item = items.get(index).and_then(|item| item.lock().take());
            let result = item.map(&work);
            results.lock().extend(result);
        };
        match self.0.as_ref().filter(|_| items.len() > 1) {
            // A broadcast gives every item a thread of its own, so that they can wait for each other.
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, thread| run(1 + thread.index()));
                run(0);
            }),
            None => run(0),
        }
        all_or_cause(results.into_inner()).map(drop)
    }
}

/// Work that is called off because other work failed reports `Cancelled`, which is not the cause.
fn all_or_cause<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let (values, errors): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    let cause = errors.into_iter().filter_map(Result::err).min_by_key(|error| matches!(error, Error::Cancelled));
    cause.map_or_else(|| values.into_iter().collect(), Err)
}

/// Runs `aside` on another thread while `here` runs on this one. An error of `here` comes first,
/// unless it is `Cancelled`.
pub(crate) fn both<A, B: Send>(
    here: impl FnOnce() -> Result<A>,
    aside: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let thread = spawn(scope, aside)?;
        let first = here();
        match (first, join(thread)) {
            (Err(Error::Cancelled), Err(cause)) => Err(cause),
            (first, second) => Ok((first?, second?)),
        }
    })
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<thread::ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().spawn_scoped(scope, work).map_err(|error| Error::io("a new thread", error))
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}
