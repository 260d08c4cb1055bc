//! Lasting threads in a row, each of which works on a job and hands it to the next.

use std::{
    panic,
    sync::mpsc::{Receiver, Sender, channel},
    thread::{self, JoinHandle},
};

use crate::{Error, Result};

/// A job that has failed goes on as its error, so that outcomes keep their order.
pub(super) struct Pipeline<J> {
    first: Sender<Result<J>>,
    last: Receiver<Result<J>>,
    threads: Vec<JoinHandle<()>>,
}

impl<J: Send + 'static> Pipeline<J> {
    pub fn new<W: FnMut(&J) -> Result<()> + Send + 'static>(workers: impl IntoIterator<Item = W>) -> Result<Self> {
        let (first, last) = channel();
        let mut pipeline = Self { first, last, threads: Vec::new() };
        for (index, mut work) in workers.into_iter().enumerate() {
            let (to_next, from_this) = channel();
            let jobs = std::mem::replace(&mut pipeline.last, from_this);
            let serve = move || {
                for job in jobs {
                    // Nobody listens only while the pipeline is being dropped.
                    let _ = to_next.send(job.and_then(|job| work(&job).map(|()| job)));
                }
            };
            let thread = thread::Builder::new().name(format!("vkinfer-device-{index}")).spawn(serve);
            pipeline.threads.push(thread.map_err(|error| Error::io("a new thread", error))?);
        }
        Ok(pipeline)
    }

    pub fn send(&self, job: J) {
        // If a worker has panicked, `receive` passes that on.
        let _ = self.first.send(Ok(job));
    }

    /// The outcome of the oldest job that has not been received.
    pub fn receive(&mut self) -> Result<J> {
        self.last.recv().unwrap_or_else(|_| {
            let payload = self.stop();
            panic::resume_unwind(payload.unwrap_or_else(|| Box::new("a device's worker has ended")))
        })
    }
}

impl<J> Pipeline<J> {
    /// Each thread ends once the one before it has. Returns the first panic among them.
    fn stop(&mut self) -> Option<Box<dyn std::any::Any + Send>> {
        self.first = channel().0;
        let outcomes = Vec::from_iter(self.threads.drain(..).map(JoinHandle::join));
        outcomes.into_iter().find_map(Result::err)
    }
}

impl<J> Drop for Pipeline<J> {
    fn drop(&mut self) {
        self.stop();
    }
}
