//! Hands a pass to the device in as few pieces as can be: one, unless a routed mixture cuts it.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Offload, OffloadProgram, State,
    in_order::run_in_order,
    program::{DeviceTask, Task},
    streaming::Filling,
};
use crate::{
    Result,
    backend::{Batch, Job, Program, Step, Upload, Work},
};

/// A part of one device's way through a pass.
pub(in crate::exec) enum Leg<'a> {
    Step(&'a mut OffloadProgram, &'a Batch),
    /// The device waits until the host returns from the meeting of this number.
    Meeting(usize),
}

/// What the host does when the device calls.
enum Errand<'a> {
    Compute(&'a mut dyn Program, &'a Batch),
    Meet(usize),
}

/// Work that is gathered to be submitted together.
struct Gathered<'a, 's> {
    state: &'s mut State,
    meet: &'s dyn Fn(usize) -> Result<()>,
    work: Vec<Work<'a>>,
    errands: Vec<Errand<'a>>,
    /// Whether the device has yet to wait for the last errand.
    is_host_busy: bool,
    /// Whether the next program is the first that may read the caches' tables.
    needs_tables: bool,
}

impl Offload {
    /// Returns when all is done. Nothing is left running, even after an error.
    pub fn run(&self, legs: Vec<Leg<'_>>, meet: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let state = &mut *self.state.lock();
        let logs = Vec::from_iter(legs.iter().flat_map(|leg| match leg {
            Leg::Step(program, _) => program.logs.clone(),
            Leg::Meeting(_) => Vec::new(),
        }));
        let uses_caches = !logs.is_empty();
        if uses_caches {
            self.refill_with(state)?;
            state.caches.begin_step()?;
        }
        let gathered = Gathered {
            state,
            meet,
            work: Vec::new(),
            errands: Vec::new(),
            is_host_busy: false,
            needs_tables: uses_caches,
        };
        let outcome = gathered.run(legs);
        if uses_caches {
            state.caches.end_step(outcome.is_ok().then_some(logs));
        }
        outcome
    }

    /// Refills the caches now, while the device has other work, and not at the start of the next step.
    pub fn refill(&self) -> Result<()> {
        // A device that is in a later pass has done so.
        self.state.try_lock().map_or(Ok(()), |mut state| self.refill_with(&mut state))
    }

    fn refill_with(&self, State { caches, chooser, traffic, .. }: &mut State) -> Result<()> {
        let misses = caches.refill(traffic)?;
        if let Some(chooser) = chooser.as_mut().filter(|_| misses.layers > 0) {
            self.misses_on_cpu.store(chooser.prefers_cpu(&misses, self.misses_on_cpu()), Relaxed);
        }
        Ok(())
    }
}

impl<'a> Gathered<'a, '_> {
    fn run(mut self, legs: Vec<Leg<'a>>) -> Result<()> {
        for leg in legs {
            match leg {
                Leg::Step(program, batch) => {
                    self.state.traffic.uploaded_bytes += program.read_in_place;
                    program.tasks.iter_mut().try_for_each(|task| self.add(task, batch))?;
                }
                Leg::Meeting(number) => self.call_host(Errand::Meet(number)),
            }
        }
        self.flush()
    }

    fn add(&mut self, task: &'a mut Task, batch: &'a Batch) -> Result<()> {
        match task {
            Task::Device(task) => self.add_job(task, batch)?,
            // It depends on nothing that is still to run, so the device need not call for it.
            Task::Cpu(program) if self.work.is_empty() => compute(&mut **program, batch)?,
            Task::Cpu(program) => self.call_host(Errand::Compute(&mut **program, batch)),
            Task::Routed(routed) => {
                self.flush()?;
                routed.run(self.state)?;
            }
        }
        Ok(())
    }

    fn add_job(&mut self, task: &'a mut DeviceTask, batch: &'a Batch) -> Result<()> {
        let DeviceTask { program, stream, is_beside_cpu } = task;
        let mut filling = Filling::default();
        for weight in stream.iter().flat_map(|stream| &stream.weights) {
            weight.fill(&self.state.caches, &mut filling)?;
        }
        let Filling { across_bus, from_caches: mut copies } = filling;
        if std::mem::take(&mut self.needs_tables) {
            copies.extend(self.state.caches.table_updates()?);
        }
        if !*is_beside_cpu {
            self.await_host();
        }
        let upload = stream.as_ref().map(|stream| Upload { stream: stream.number, transfers: across_bus });
        self.work.push(Work::Run(Job { program: &mut **program, batch, copies, upload }));
        Ok(())
    }

    fn call_host(&mut self, errand: Errand<'a>) {
        self.await_host();
        self.work.push(Work::CallHost);
        self.errands.push(errand);
        self.is_host_busy = true;
    }

    fn await_host(&mut self) {
        if std::mem::take(&mut self.is_host_busy) {
            self.work.push(Work::AwaitHost);
        }
    }

    /// Runs all that has been gathered to its end.
    fn flush(&mut self) -> Result<()> {
        self.await_host();
        let work = std::mem::take(&mut self.work);
        let mut errands = std::mem::take(&mut self.errands);
        let mut host = |call: usize| match &mut errands[call] {
            Errand::Compute(program, batch) => compute(*program, batch),
            Errand::Meet(number) => (self.meet)(*number),
        };
        let uploads = work.iter().filter_map(|item| match item {
            Work::Run(job) => job.upload.as_ref(),
            Work::CallHost | Work::AwaitHost => None,
        });
        let sources = Vec::from_iter(uploads.flat_map(|upload| &upload.transfers).map(|transfer| &transfer.from));
        let State { timeline, uploader, traffic, .. } = &mut *self.state;
        // What is not pinned goes through the host's hands.
        match timeline.as_mut().filter(|_| sources.iter().all(|source| source.is_pinned())) {
            Some(timeline) => {
                traffic.uploaded_bytes += sources.iter().map(|source| source.len()).sum::<usize>();
                timeline.run(work, &mut host)
            }
            None => run_in_order(work, uploader, &mut host),
        }
    }
}

fn compute(program: &mut dyn Program, batch: &Batch) -> Result<()> {
    // Nothing that depends on a position has weights in host memory.
    program.submit(Step::new(0, &batch.tokens))?;
    program.wait()
}
