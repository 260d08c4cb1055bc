//! Does a timeline's work without one: the host submits each piece when its turn has come.

use super::uploader::Uploader;
use crate::{
    Result,
    backend::{BatchProgram, Job, Work},
};

/// Like [`Timeline::run`](crate::backend::Timeline::run).
pub(super) fn run_in_order(
    work: Vec<Work<'_>>,
    uploader: &mut Uploader,
    host: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let mut running = Running::default();
    let mut calls = 0..;
    let outcome = work.into_iter().try_for_each(|item| match item {
        Work::Run(job) => running.start(job, uploader),
        Work::CallHost => running.wait_for(|_| true),
        // By now the device has whatever it can do meanwhile.
        Work::AwaitHost => calls.next().map_or(Ok(()), &mut *host),
    });
    outcome.and(running.wait_for(|_| true)).and(uploader.finish())
}

/// Programs that have not been waited for, each with the stream that it reads.
#[derive(Default)]
struct Running<'a>(Vec<(&'a mut dyn BatchProgram, Option<usize>)>);

impl<'a> Running<'a> {
    fn start(&mut self, Job { program, batch, copies, upload }: Job<'a>, uploader: &mut Uploader) -> Result<()> {
        let stream = upload.as_ref().map(|upload| upload.stream);
        // Copies go to that stream, or else to tables, before the first program of all.
        self.wait_for(|read| read.is_some() && read == stream)?;
        uploader.send_within_device(&copies)?;
        uploader.send(&upload.map(|upload| upload.transfers).unwrap_or_default())?;
        uploader.finish()?;
        let submitted = program.submit(batch);
        self.0.push((program, stream));
        submitted
    }

    /// Waits for all that are `chosen`, even if some fail.
    fn wait_for(&mut self, chosen: impl Fn(Option<usize>) -> bool) -> Result<()> {
        let waits = self.0.extract_if(.., |(_, stream)| chosen(*stream)).map(|(program, _)| program.wait());
        Vec::from_iter(waits).into_iter().collect()
    }
}
