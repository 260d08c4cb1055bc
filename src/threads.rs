//! Short-lived threads for work that mostly waits on a disk or a driver.

use std::{panic, thread};

use crate::{Error, Result};

/// Runs `work` on every item at once. Of several errors, one that is not `Cancelled` is returned.
pub(crate) fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<Result<T>> = thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| spawn(scope, || work(item))).collect();
        threads.into_iter().map(|thread| join(thread?)).collect()
    });
    let (values, errors): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    let cause = errors.into_iter().filter_map(Result::err).min_by_key(|error| matches!(error, Error::Cancelled));
    cause.map_or_else(|| values.into_iter().collect(), Err)
}

/// Runs `aside` on another thread while `here` runs on this one. An error of `here` comes first.
pub(crate) fn both<A, B: Send>(
    here: impl FnOnce() -> Result<A>,
    aside: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let thread = spawn(scope, aside)?;
        let first = here();
        let second = join(thread);
        Ok((first?, second?))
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
