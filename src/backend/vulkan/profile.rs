//! Time spent in each kernel, from the device's own timestamps.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, sync::Arc};

use ash::vk;
use parking_lot::Mutex;
use serde::Serialize;

use super::{
    commands::Recorder,
    device::Device,
    schedule::{Command, Slot},
};
use crate::Result;

/// The total for one kernel at one shape.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel, its weight format and its shape.
    pub kernel: String,
    /// How often it was dispatched.
    pub calls: usize,
    /// Time on the device.
    pub seconds: f64,
    /// Bytes of weights that it read.
    pub weight_bytes: f64,
}

/// Totals by label, while profiling is on.
#[derive(Clone, Default)]
pub(super) struct Profiler(Arc<Mutex<Option<BTreeMap<String, KernelTime>>>>);

/// Two timestamps for each command of one recording.
pub(super) struct Timestamps {
    device: Arc<Device>,
    pool: vk::QueryPool,
    commands: Vec<KernelTime>,
    profiler: Profiler,
}

impl Profiler {
    pub fn start(&self) {
        *self.0.lock() = Some(BTreeMap::new());
    }

    pub fn take(&self) -> Vec<KernelTime> {
        let mut times =
            Vec::from_iter(self.0.lock().iter_mut().flat_map(|totals| std::mem::take(totals).into_values()));
        times.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        times
    }

    pub fn timestamps<'a>(
        &self,
        device: &Arc<Device>,
        slots: impl Iterator<Item = (&'a Command, &'a Slot)>,
    ) -> Result<Option<Timestamps>> {
        if self.0.lock().is_none() {
            return Ok(None);
        }
        let commands = slots.map(|(command, slot)| match command {
            Command::Copy(_) => KernelTime { kernel: "copy".into(), ..Default::default() },
            Command::Dispatch(it) => {
                let share = slot.groups.len() as f64 / it.groups as f64;
                KernelTime { kernel: it.label.clone(), weight_bytes: it.weight_bytes * share, ..Default::default() }
            }
        });
        let commands: Vec<_> = commands.collect();
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
        // SAFETY: a recording has at least one command.
        let pool = unsafe { device.raw.create_query_pool(&info.query_count(2 * commands.len() as u32), None) };
        let pool = pool.map_err(device.failed("creating timestamps"))?;
        Ok(Some(Timestamps { device: device.clone(), pool, commands, profiler: self.clone() }))
    }
}

impl Timestamps {
    pub fn mark(&self, recorder: &Recorder<'_>, query: u32) {
        let device = &self.device.raw;
        // SAFETY: the pool has this query and outlives the commands; the queue has timestamps.
        unsafe {
            if query == 0 {
                device.cmd_reset_query_pool(recorder.raw, self.pool, 0, 2 * self.commands.len() as u32);
            }
            device.cmd_write_timestamp(recorder.raw, vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.pool, query);
        }
    }

    /// Adds a finished run to the totals.
    pub fn collect(&self) -> Result<()> {
        let mut ticks = vec![0u64; 2 * self.commands.len()];
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the run wrote every query.
        unsafe { self.device.raw.get_query_pool_results(self.pool, 0, &mut ticks, flags) }
            .map_err(self.device.failed("reading timestamps"))?;
        let physical = &self.device.physical;
        let (mask, tick) =
            (u64::MAX >> (64 - physical.timestamp_bits), f64::from(physical.limits.timestamp_period) * 1e-9);
        let mut totals = self.profiler.0.lock();
        for (command, [start, end]) in self.commands.iter().zip(ticks.as_chunks().0) {
            let total = totals.get_or_insert_default().entry(command.kernel.clone()).or_default();
            total.kernel.clone_from(&command.kernel);
            total.calls += 1;
            total.seconds += (end.wrapping_sub(*start) & mask) as f64 * tick;
            total.weight_bytes += command.weight_bytes;
        }
        Ok(())
    }
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        // SAFETY: the recording's commands, which write the queries, are dropped first.
        unsafe { self.device.raw.destroy_query_pool(self.pool, None) };
    }
}
