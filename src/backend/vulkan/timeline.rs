//! Submits a whole pass at once. Semaphores hold its parts back until their uploads have arrived, or the host has
//! done its share.
#![allow(unsafe_code)]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ash::vk;
use parking_lot::Mutex;

use super::{
    commands::Commands,
    device::{Device, Queue},
    program::Recording,
    schedule::Pace,
    semaphore::{Point, Semaphore},
};
use crate::{
    Error, Result,
    backend::{Job, Timeline, Transfer, Upload, Work},
};

/// Half a layer of decoding takes less than this, so the host answers those calls without sleeping.
const POLLING: Duration = Duration::from_millis(2);

pub(super) struct VulkanTimeline {
    device: Arc<Device>,
    /// Recorded anew for each run, like the uploads.
    copies: Commands,
    uploads: Commands,
    computed: Semaphore,
    uploaded: Semaphore,
    answered: Semaphore,
}

/// Command buffers that wait for some points, and then signal one.
struct Submit {
    queue: Queue,
    waits: Vec<Point>,
    buffers: Vec<vk::CommandBuffer>,
    signal: Point,
}

/// A run, laid out. Each wait comes after its signal, so the queues could as well be one.
#[derive(Default)]
struct Course {
    /// What goes into each call of the driver.
    submissions: Vec<Vec<Submit>>,
    /// For each call of the host: what it waits for, and what it then signals.
    calls: Vec<(Point, Point)>,
    /// Of the compute queue's next `Submit`.
    waits: Vec<Point>,
    buffers: Vec<vk::CommandBuffer>,
    /// When each stream has been read for the last time so far.
    stream_ends: [Option<Point>; 2],
    /// The cost of the last submission, and of all, where one may cost 1.
    load: f64,
    total_load: f64,
}

impl Course {
    fn push(&mut self, submit: Submit) {
        match self.submissions.last_mut().filter(|last| last.iter().all(|it| it.queue == submit.queue)) {
            Some(last) => last.push(submit),
            None => self.submissions.push(vec![submit]),
        }
    }

    /// Returns the point at which all programs so far are done.
    fn close(&mut self, computed: &mut Semaphore) -> Point {
        let signal = computed.next_point();
        let waits = std::mem::take(&mut self.waits);
        let buffers = std::mem::take(&mut self.buffers);
        self.push(Submit { queue: Queue::Compute, waits, buffers, signal });
        signal
    }

    /// Makes only later programs wait for `point`.
    fn wait_for(&mut self, point: Point, computed: &mut Semaphore) {
        if !self.buffers.is_empty() {
            self.close(computed);
        }
        self.waits.push(point);
    }

    fn add(&mut self, buffer: vk::CommandBuffer, load: f64, computed: &mut Semaphore) {
        // A driver may join all that one call submits into one job, which a watchdog then times.
        if self.load > 0.0 && self.load + load > 1.0 {
            if !self.buffers.is_empty() {
                self.close(computed);
            }
            self.submissions.push(Vec::new());
            self.load = 0.0;
        }
        self.buffers.push(buffer);
        self.load += load;
        self.total_load += load;
    }
}

impl VulkanTimeline {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            copies: Commands::new(device, Queue::Compute)?,
            uploads: Commands::new(device, Queue::Transfer)?,
            computed: Semaphore::new(device)?,
            uploaded: Semaphore::new(device)?,
            answered: Semaphore::new(device)?,
        })
    }

    fn lay_out<'w>(&mut self, work: &'w mut [Work<'_>]) -> Result<(Course, Vec<&'w Recording>)> {
        for commands in [&mut self.copies, &mut self.uploads].into_iter().filter(|it| !it.recorded().is_empty()) {
            commands.clear()?;
        }
        let mut course = Course::default();
        let mut recordings = Vec::new();
        for item in work {
            match item {
                Work::Run(job) => recordings.push(self.add_job(job, &mut course)?),
                Work::CallHost => {
                    let reached = course.close(&mut self.computed);
                    course.calls.push((reached, self.answered.next_point()));
                }
                Work::AwaitHost => {
                    if let Some(&(_, answer)) = course.calls.last() {
                        course.wait_for(answer, &mut self.computed);
                    }
                }
            }
        }
        if !course.buffers.is_empty() || !course.waits.is_empty() {
            course.close(&mut self.computed);
        }
        Ok((course, recordings))
    }

    fn add_job<'w>(&mut self, job: &'w mut Job<'_>, course: &mut Course) -> Result<&'w Recording> {
        let Job { program, batch, copies, upload } = job;
        let foreign = || Error::invalid_input(format!("a program does not belong to {}", self.device.name));
        let recording =
            program.for_timeline(batch)?.and_then(|it| it.downcast_mut::<Recording>()).ok_or_else(foreign)?;
        if let Some(Upload { stream, transfers }) = upload.as_ref().filter(|it| !it.transfers.is_empty()) {
            let signal = self.uploaded.next_point();
            course.wait_for(signal, &mut self.computed);
            let buffers = vec![record(&mut self.uploads, transfers, Queue::Transfer)?];
            let waits = Vec::from_iter(course.stream_ends[*stream]);
            course.push(Submit { queue: Queue::Transfer, waits, buffers, signal });
        }
        if !copies.is_empty() {
            course.buffers.push(record(&mut self.copies, copies, Queue::Compute)?);
        }
        for (buffer, load) in recording.lend()? {
            course.add(buffer, load, &mut self.computed);
        }
        if let Some(Upload { stream, .. }) = upload {
            course.stream_ends[*stream] = Some(course.close(&mut self.computed));
        }
        Ok(recording)
    }
}

fn record(commands: &mut Commands, transfers: &[Transfer], queue: Queue) -> Result<vk::CommandBuffer> {
    commands.record(|recorder| {
        // On the other queue a semaphore orders them.
        if queue == Queue::Compute {
            recorder.barrier();
        }
        recorder.copy(transfers)
    })?;
    Ok(commands.recorded()[commands.recorded().len() - 1])
}

impl Timeline for VulkanTimeline {
    fn run(&mut self, mut work: Vec<Work<'_>>, host: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let (course, recordings) = self.lay_out(&mut work)?;
        let start = Instant::now();
        let mut flight = Flight { device: &self.device, unanswered: &course.calls, ends: [None; 2] };
        flight.submit(&course.submissions)?;
        let mut on_host = Duration::ZERO;
        for call in 0..course.calls.len() {
            flight.answer(|| {
                let called = Instant::now();
                host(call).map(|()| on_host += called.elapsed())
            })?;
        }
        flight.land()?;

        let elapsed = start.elapsed().saturating_sub(on_host);
        let mut paces: Vec<&Arc<Pace>> = recordings.iter().map(|recording| recording.pace()).collect();
        paces.sort_by_key(|pace| Arc::as_ptr(pace));
        paces.dedup_by_key(|pace| Arc::as_ptr(pace));
        // Only the whole was timed, so each is corrected by the same factor.
        paces.into_iter().for_each(|pace| pace.observe(course.total_load * pace.budget(), elapsed));
        recordings.into_iter().try_for_each(Recording::collect_timestamps)
    }

    fn turn(&self) -> Arc<Mutex<()>> {
        self.device.turn.clone()
    }
}

/// Submitted work. However it is left, nothing waits for the host afterwards, and nothing is still running.
struct Flight<'a> {
    device: &'a Device,
    unanswered: &'a [(Point, Point)],
    /// The last signal that was submitted to each queue.
    ends: [Option<Point>; 2],
}

impl Flight<'_> {
    fn submit(&mut self, submissions: &[Vec<Submit>]) -> Result<()> {
        // Both are held throughout. A thread that took one between two submissions might wait for it to drain, which
        // it cannot before this thread answers.
        let compute = self.device.queue(Queue::Compute).lock();
        let transfer = self.device.has_two_queues().then(|| self.device.queue(Queue::Transfer).lock());
        for submits in submissions {
            let Some(last) = submits.last() else { continue };
            let queue = transfer.as_ref().filter(|_| last.queue == Queue::Transfer).unwrap_or(&compute);
            let waits = submits.iter().map(|it| it.waits.iter().map(|wait| (wait.semaphore, wait.value)).unzip());
            let waits: Vec<(Vec<vk::Semaphore>, Vec<u64>)> = waits.collect();
            let most_waits = submits.iter().map(|it| it.waits.len()).max().unwrap_or(0);
            let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; most_waits];
            let mut values = Vec::from_iter(submits.iter().zip(&waits).map(|(submit, (_, values))| {
                vk::TimelineSemaphoreSubmitInfo::default()
                    .wait_semaphore_values(values)
                    .signal_semaphore_values(std::slice::from_ref(&submit.signal.value))
            }));
            let infos = submits.iter().zip(&waits).zip(&mut values).map(|((submit, (semaphores, _)), values)| {
                vk::SubmitInfo::default()
                    .wait_semaphores(semaphores)
                    .wait_dst_stage_mask(&stages[..semaphores.len()])
                    .command_buffers(&submit.buffers)
                    .signal_semaphores(std::slice::from_ref(&submit.signal.semaphore))
                    .push_next(values)
            });
            // SAFETY: the queue is locked, and the buffers are recorded and not in flight. They and all that they use
            // are borrowed for longer than this flight, which waits for them.
            unsafe { self.device.raw.queue_submit(**queue, &Vec::from_iter(infos), vk::Fence::null()) }
                .map_err(self.device.failed("submitting work"))?;
            self.ends[last.queue as usize] = Some(last.signal);
        }
        Ok(())
    }

    /// Serves the next call.
    fn answer(&mut self, host: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some((&(reached, answer), later)) = self.unanswered.split_first() else { return Ok(()) };
        // SAFETY: the timeline's semaphores outlive its flights.
        unsafe { self.device.reach(&[reached], Instant::now() + POLLING) }?;
        host()?;
        // SAFETY: only the host signals this one, with values that rise.
        unsafe { self.device.signal(answer) }?;
        self.unanswered = later;
        Ok(())
    }

    fn land(&mut self) -> Result<()> {
        // SAFETY: as in `answer`. The last answer stands for all before it.
        let released = std::mem::take(&mut self.unanswered).last().map(|call| unsafe { self.device.signal(call.1) });
        let ends = Vec::from_iter(std::mem::take(&mut self.ends).into_iter().flatten());
        if !ends.is_empty() {
            // SAFETY: as in `answer`.
            unsafe { self.device.reach(&ends, Instant::now() + POLLING) }?;
        }
        released.unwrap_or(Ok(()))
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        // Whatever cut the run short is reported instead.
        let _ = self.land();
    }
}
