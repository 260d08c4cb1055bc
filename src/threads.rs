//! Short-lived threads for work that mostly waits on a disk or a driver.

use std::{panic, sync::LazyLock, thread};

use crate::{Error, Result};

/// Whether this many threads can spin, and leave as many cores to whatever they wait for.
pub(crate) fn may_spin(threads: usize) -> bool {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    2 * threads <= *CORES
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
