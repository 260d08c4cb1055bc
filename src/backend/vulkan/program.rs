//! A compiled graph: commands that are recorded once and replayed for each step.
#![allow(unsafe_code)]

use std::{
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
    profile::Timestamps,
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
    _resources: Vec<Command>,
    costs: Vec<f64>,
    pace: Arc<Pace>,
    submitted: Instant,
    last_run: Duration,
    /// How long before and after its expected end the host polls for a run.
    polling: Duration,
}

impl Recording {
    pub fn new(backend: &VulkanBackend, list: Vec<Command>) -> Result<Self> {
        let segments = schedule(&list, backend.pace.budget());
        Self::from_segments(backend, list, &segments)
    }

    pub fn from_segments(backend: &VulkanBackend, list: Vec<Command>, segments: &[Segment]) -> Result<Self> {
        let pipelines = &backend.pipelines;
        let dispatches = || list.iter().filter_map(Command::as_dispatch);
        pipelines.prepare(dispatches().map(|dispatch| &dispatch.kernel))?;
        let mut descriptors = Descriptors::new(pipelines, dispatches().count())?;
        let sets = list.iter().map(|command| command.as_dispatch().map(|it| descriptors.bind(it)).transpose());
        let sets = sets.collect::<Result<Vec<_>>>()?;
        let slots = || segments.iter().flat_map(|segment| &segment.slots);
        let timestamps =
            backend.profiler.timestamps(&pipelines.device, slots().map(|slot| (&list[slot.command], slot)))?;

        let mut commands = Commands::new(&pipelines.device, Queue::Compute)?;
        let mut recorded = 0;
        for (index, segment) in segments.iter().enumerate() {
            commands.record(|recorder| {
                for slot in &segment.slots {
                    // Under a profile, commands must not overlap.
                    if slot.after_barrier || timestamps.is_some() {
                        recorder.barrier();
                    }
                    timestamps.iter().for_each(|timestamps| timestamps.mark(recorder, 2 * recorded));
                    match (&list[slot.command], sets[slot.command]) {
                        (Command::Copy(transfer), _) => recorder.copy(transfer)?,
                        (Command::Dispatch(it), set) => {
                            dispatch(recorder, pipelines, it, set.unwrap_or_default(), slot)?
                        }
                    }
                    timestamps.iter().for_each(|timestamps| timestamps.mark(recorder, 2 * recorded + 1));
                    recorded += 1;
                }
                if index + 1 == segments.len() {
                    recorder.publish_copies();
                }
                Ok(())
            })?;
        }
        Ok(Self {
            commands,
            timestamps,
            _descriptors: descriptors,
            _resources: list,
            costs: segments.iter().map(|segment| segment.cost).collect(),
            pace: backend.pace.clone(),
            submitted: Instant::now(),
            last_run: Duration::ZERO,
            polling: pipelines.device.physical.hardware.polling(),
        })
    }

    /// Segments go together while they fit the budget, which grows as the device proves fast.
    pub fn submit(&mut self) -> Result<()> {
        self.wait()?;
        self.submitted = Instant::now();
        let (costs, budget) = (&self.costs, self.pace.budget());
        self.commands.submit(|start| {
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
            self.pace.observe(self.costs.iter().sum(), self.pace.time_alone(self.submitted));
        }
        self.timestamps.iter().try_for_each(Timestamps::collect)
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
    /// Where the commands read the position and the tokens from.
    pub step: HostRegion,
    pub limits: StepLimits,
}

impl Pending for VulkanProgram {
    fn wait(&mut self) -> Result<()> {
        self.recording.wait()
    }
}

impl Program for VulkanProgram {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        self.limits.check(step)?;
        self.recording.wait()?;
        let words = [step.position as u32].into_iter().chain(step.tokens.iter().copied());
        for (bytes, word) in self.step.write()?.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_ne_bytes();
        }
        self.recording.submit()
    }
}
