//! A compiled graph: commands that are recorded once and replayed for each step.
#![allow(unsafe_code)]

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use ash::vk;

use super::{
    VulkanBackend,
    commands::{Commands, Recorder},
    descriptors::Descriptors,
    device::Queue,
    kernel::Dispatch,
    pipelines::Pipelines,
    profile::{Profiler, Timestamps},
    schedule::{Command, Pace, Segment, Slot, schedule},
};
use crate::{
    HostRegion, Result,
    backend::{Pending, Program, Step, StepLimits},
};

/// Commands, ready to replay.
pub(super) struct Recording {
    // First, so that dropping waits for the work before anything that it uses goes.
    commands: Commands,
    timestamps: Option<Timestamps>,
    _descriptors: Descriptors,
    /// Keeps the buffers alive.
    list: Vec<Command>,
    host_writes: Vec<HostRegion>,
    costs: Vec<f64>,
    /// The budget for which dispatches were cut, if any was.
    cut_for: Option<f64>,
    studio: Studio,
    submitted: Instant,
    last_run: Duration,
    /// How long before and after its expected end the host polls for a run.
    polling: Duration,
}

/// What a recording needs of its device.
#[derive(Clone)]
pub(super) struct Studio {
    pipelines: Arc<Pipelines>,
    profiler: Profiler,
    pace: Arc<Pace>,
}

impl Studio {
    pub fn new(backend: &VulkanBackend, list: &[Command]) -> Self {
        // Reading across the bus is many times slower than anything that the device's pace was learnt from.
        let mut reads =
            list.iter().filter_map(Command::as_dispatch).filter(|it| it.cost > 0.0).flat_map(Dispatch::reads);
        let crosses_bus = !backend.capabilities.unified_memory && reads.any(|buffer| buffer.host().is_ok());
        let pace = if crosses_bus { Arc::default() } else { backend.pace.clone() };
        Self { pipelines: backend.pipelines.clone(), profiler: backend.profiler.clone(), pace }
    }
}

impl Recording {
    pub fn new(backend: &VulkanBackend, list: Vec<Command>) -> Result<Self> {
        Self::at_current_pace(Studio::new(backend, &list), list)
    }

    fn at_current_pace(studio: Studio, list: Vec<Command>) -> Result<Self> {
        let budget = studio.pace.budget();
        let (segments, is_cut) = (schedule(&list, budget), list.iter().any(|command| command.cuts(budget) > 1));
        Ok(Self { cut_for: is_cut.then_some(budget), ..Self::from_segments(studio, list, &segments)? })
    }

    pub fn from_segments(studio: Studio, list: Vec<Command>, segments: &[Segment]) -> Result<Self> {
        let pipelines = &studio.pipelines;
        let dispatches = || list.iter().filter_map(Command::as_dispatch);
        pipelines.prepare(dispatches().map(|dispatch| &dispatch.kernel))?;
        let mut descriptors = Descriptors::new(pipelines, dispatches().count())?;
        let sets = list.iter().map(|command| command.as_dispatch().map(|it| descriptors.bind(it)).transpose());
        let sets = sets.collect::<Result<Vec<_>>>()?;
        let slots = || segments.iter().flat_map(|segment| &segment.slots);
        let timestamps =
            studio.profiler.timestamps(&pipelines.device, slots().map(|slot| (&list[slot.command], slot)))?;

        let mut commands = Commands::new(&pipelines.device, Queue::Compute)?;
        let mut recorded = 0;
        for (index, segment) in segments.iter().enumerate() {
            commands.record(|recorder| {
                for slot in &segment.slots {
                    if recorded == 0 {
                        recorder.opening_barrier();
                    } else if slot.after_barrier || timestamps.is_some() {
                        // Under a profile, commands must not overlap.
                        recorder.barrier();
                    }
                    timestamps.iter().for_each(|timestamps| timestamps.mark(recorder, 2 * recorded));
                    match (&list[slot.command], sets[slot.command]) {
                        (Command::Copy(transfer), _) => recorder.copy(std::slice::from_ref(transfer))?,
                        (Command::Dispatch(it), set) => {
                            dispatch(recorder, pipelines, it, set.unwrap_or_default(), slot)?
                        }
                    }
                    timestamps.iter().for_each(|timestamps| timestamps.mark(recorder, 2 * recorded + 1));
                    recorded += 1;
                }
                if index + 1 == segments.len() {
                    recorder.publish();
                }
                Ok(())
            })?;
        }
        Ok(Self {
            commands,
            timestamps,
            _descriptors: descriptors,
            host_writes: list.iter().flat_map(Command::outputs).filter_map(|it| it.host().ok()).cloned().collect(),
            list,
            costs: segments.iter().map(|segment| segment.cost).collect(),
            cut_for: None,
            submitted: Instant::now(),
            last_run: Duration::ZERO,
            polling: pipelines.device.physical.hardware.polling(),
            studio,
        })
    }

    /// Returns what one submission may cost.
    fn prepare(&mut self) -> Result<f64> {
        self.wait()?;
        let budget = self.studio.pace.budget();
        // Each cut leaves part of the device idle, so they go once it has proved faster.
        if self.cut_for.is_some_and(|old| budget >= 4.0 * old) {
            *self = Self::at_current_pace(self.studio.clone(), self.list.clone())?;
        }
        Ok(budget)
    }

    /// For a timeline: each command buffer, with its cost as a share of one submission.
    pub fn lend(&mut self) -> Result<Vec<(vk::CommandBuffer, f64)>> {
        let budget = self.prepare()?;
        Ok(self.commands.recorded().iter().zip(&self.costs).map(|(&buffer, cost)| (buffer, cost / budget)).collect())
    }

    pub fn pace(&self) -> &Arc<Pace> {
        &self.studio.pace
    }

    /// After each run.
    pub fn collect_timestamps(&self) -> Result<()> {
        self.timestamps.iter().try_for_each(Timestamps::collect)
    }

    /// Segments go together while they fit the budget, which grows as the device proves fast.
    pub fn submit(&mut self) -> Result<()> {
        let budget = self.prepare()?;
        self.submitted = Instant::now();
        let costs = &self.costs;
        self.commands.submit(&self.host_writes, |start| {
            let mut left = budget;
            let fitting = costs[start..].iter().take_while(|&cost| {
                left -= cost;
                left >= 0.0
            });
            start + fitting.count()
        })
    }

    pub fn wait(&mut self) -> Result<()> {
        let expected = |time| self.submitted + time;
        let span = expected(self.last_run.saturating_sub(self.polling))..expected(self.last_run + self.polling);
        let Some(ended_just_now) = self.commands.wait_polling(span)? else { return Ok(()) };
        if ended_just_now {
            self.last_run = self.submitted.elapsed();
            let pace = &self.studio.pace;
            pace.observe(self.costs.iter().sum(), pace.time_alone(self.submitted));
        }
        self.collect_timestamps()
    }
}

#[cfg(test)]
impl Recording {
    pub fn segments(&self) -> usize {
        self.costs.len()
    }
}

fn dispatch(
    recorder: &Recorder<'_>,
    pipelines: &Pipelines,
    it: &Dispatch,
    set: vk::DescriptorSet,
    slot: &Slot,
) -> Result<()> {
    let (device, raw, compute) = (&recorder.device.raw, recorder.raw, vk::PipelineBindPoint::COMPUTE);
    let pipeline = pipelines.get(&it.kernel)?;
    let parameters = [&[slot.groups.start as u32], &it.parameters[..]].concat();
    // SAFETY: the pipeline, the set and the buffers outlive the commands. The kernel stays inside its
    // bindings, whose sizes `Bindings::check` and the lowering established.
    unsafe {
        device.cmd_bind_pipeline(raw, compute, pipeline);
        device.cmd_bind_descriptor_sets(raw, compute, pipelines.layout, 0, &[set], &[]);
        device.cmd_push_constants(
            raw,
            pipelines.layout,
            vk::ShaderStageFlags::COMPUTE,
            0,
            bytemuck::cast_slice(&parameters),
        );
        device.cmd_dispatch(raw, slot.groups.len() as u32, 1, 1);
    }
    Ok(())
}

pub(super) struct VulkanProgram {
    pub recording: Recording,
    /// Where the commands read the position and the tokens from, if they need them.
    pub step: Option<HostRegion>,
    pub limits: StepLimits,
}

impl VulkanProgram {
    fn set_step(&mut self, step: Step<'_>) -> Result<&mut Recording> {
        self.limits.check(step)?;
        self.recording.wait()?;
        if let Some(header) = &self.step {
            let words = [step.position as u32].into_iter().chain(step.tokens.iter().copied());
            for (bytes, word) in header.write()?.as_chunks_mut().0.iter_mut().zip(words) {
                *bytes = word.to_ne_bytes();
            }
        }
        Ok(&mut self.recording)
    }
}

impl Pending for VulkanProgram {
    fn wait(&mut self) -> Result<()> {
        self.recording.wait()
    }
}

impl Program for VulkanProgram {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.set_step(step)?.submit()
    }

    fn for_timeline(&mut self, step: Step<'_>) -> Result<Option<&mut dyn Any>> {
        Ok(Some(self.set_step(step)?))
    }
}
