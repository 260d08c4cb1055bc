//! Command buffers: recording them, submitting them, and waiting for them.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::{
    device::{Device, Queue},
    fence::Fence,
};
use crate::{
    HostRegion, Result,
    backend::Transfer,
    host::{Claim, Fence as _},
    threads,
};

const WORK: Stage = Stage::from_raw(Stage::COMPUTE_SHADER.as_raw() | Stage::TRANSFER.as_raw());
const WRITES: Access = Access::from_raw(Access::SHADER_WRITE.as_raw() | Access::TRANSFER_WRITE.as_raw());

/// The threads that wait for a device, in the whole process.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Counts this thread among those that wait for a device.
pub(super) struct Waiter(());

impl Waiter {
    pub fn new() -> Self {
        WAITING.fetch_add(1, Ordering::Relaxed);
        Self(())
    }

    /// Spins until `end`, while the work `is_running` and there are cores to spare. A thread that sleeps through
    /// the work's end wakes tens of microseconds late.
    pub fn poll(&self, end: Instant, is_running: impl Fn() -> bool) {
        while Instant::now() < end && threads::may_spin(WAITING.load(Ordering::Relaxed)) && is_running() {
            std::thread::yield_now();
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Command buffers for one queue. Dropping them waits for their work, so an owner declares them
/// before whatever that work uses.
pub(super) struct Commands {
    device: Arc<Device>,
    queue: Queue,
    pool: vk::CommandPool,
    fence: Arc<Fence>,
    buffers: Vec<vk::CommandBuffer>,
    recorded: usize,
    in_flight: bool,
    /// On the host memory that the work in flight writes.
    claims: Vec<Claim>,
}

/// Records into one command buffer. Whoever records keeps the resources alive until the work is done.
pub(super) struct Recorder<'a> {
    pub device: &'a Device,
    pub raw: vk::CommandBuffer,
}

impl Commands {
    pub fn new(device: &Arc<Device>, queue: Queue) -> Result<Self> {
        let fence = Fence::new(device)?;
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(device.family(queue));
        // SAFETY: the device has a queue of this family. Dropping the value destroys the pool.
        let pool = unsafe { device.raw.create_command_pool(&info, None) };
        Ok(Self {
            device: device.clone(),
            queue,
            pool: pool.map_err(device.failed("creating a command pool"))?,
            fence,
            buffers: Vec::new(),
            recorded: 0,
            in_flight: false,
            claims: Vec::new(),
        })
    }

    /// Records one more command buffer.
    pub fn record(&mut self, write: impl FnOnce(&Recorder<'_>) -> Result<()>) -> Result<()> {
        let (device, failed) = (&self.device, self.device.failed("recording commands"));
        if self.recorded == self.buffers.len() {
            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
            // SAFETY: `&mut self` is the only access to the pool.
            self.buffers.extend(unsafe { device.raw.allocate_command_buffers(&info) }.map_err(failed)?);
        }
        let raw = self.buffers[self.recorded];
        // SAFETY: the buffer is new, or its pool has been reset.
        unsafe { device.raw.begin_command_buffer(raw, &Default::default()) }.map_err(failed)?;
        write(&Recorder { device, raw })?;
        // SAFETY: the buffer is recording.
        unsafe { device.raw.end_command_buffer(raw) }.map_err(failed)?;
        self.recorded += 1;
        Ok(())
    }

    /// Whoever submits these themselves must wait for them before the next use.
    pub fn recorded(&self) -> &[vk::CommandBuffer] {
        &self.buffers[..self.recorded]
    }

    /// Forgets what was recorded.
    pub fn clear(&mut self) -> Result<()> {
        self.wait()?;
        self.recorded = 0;
        // SAFETY: none of the pool's buffers is in flight.
        unsafe { self.device.raw.reset_command_pool(self.pool, Default::default()) }
            .map_err(self.device.failed("recording commands"))
    }

    /// Submits what was recorded, which writes no host memory but `host_writes`. `batch_end` says where the
    /// submission that starts at a buffer ends.
    pub fn submit(&mut self, host_writes: &[HostRegion], mut batch_end: impl FnMut(usize) -> usize) -> Result<()> {
        self.wait()?;
        if self.recorded == 0 {
            return Ok(());
        }
        let submit = |fence: vk::Fence| {
            let claims = host_writes.iter().map(|region| region.claim_for_device(self.fence.clone()));
            let claims = claims.collect::<Result<Vec<_>>>()?;
            let mut start = 0;
            while start < self.recorded {
                let end = batch_end(start).clamp(start + 1, self.recorded);
                // A fence also covers everything submitted before it.
                let fence = if end == self.recorded { fence } else { vk::Fence::null() };
                self.submit_batch(start..end, fence).map_err(self.device.failed("submitting work"))?;
                start = end;
            }
            Ok(claims)
        };
        // SAFETY: the earlier work is done, and the fence goes with the last thing that can fail.
        self.claims = unsafe { self.fence.reuse(submit) }?;
        self.in_flight = true;
        Ok(())
    }

    fn submit_batch(&self, batch: Range<usize>, fence: vk::Fence) -> ash::prelude::VkResult<()> {
        let info = vk::SubmitInfo::default().command_buffers(&self.buffers[batch]);
        let queue = self.device.queue(self.queue).lock();
        // SAFETY: the buffers are recorded and not in flight, and the queue is locked. After a failure
        // no fence will cover the earlier batches, so they are waited for here.
        unsafe {
            self.device.raw.queue_submit(*queue, &[info], fence).inspect_err(|_| {
                let _ = self.device.raw.queue_wait_idle(*queue);
            })
        }
    }

    /// Like `wait`, but it polls during `span`.
    ///
    /// If there was work, returns whether it was still running, and so has ended just now.
    pub fn wait_polling(&mut self, span: Range<Instant>) -> Result<Option<bool>> {
        if !self.in_flight {
            return Ok(None);
        }
        let waiter = Waiter::new();
        let running = self.fence.outlasts(Duration::ZERO);
        if running && self.fence.outlasts(span.start.saturating_duration_since(Instant::now())) {
            waiter.poll(span.end, || self.fence.outlasts(Duration::ZERO));
        }
        self.wait().map(|()| Some(running))
    }

    pub fn wait(&mut self) -> Result<()> {
        if !self.in_flight {
            return Ok(());
        }
        self.fence.wait()?;
        self.in_flight = false;
        self.claims.clear();
        Ok(())
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the work is done, or the device is lost.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) };
    }
}

impl Recorder<'_> {
    /// Copies between the same two buffers go into one command. They must not overlap each other.
    pub fn copy(&self, transfers: &[Transfer]) -> Result<()> {
        let mut by_buffers: BTreeMap<[vk::Buffer; 2], Vec<vk::BufferCopy>> = BTreeMap::new();
        for transfer @ Transfer { from, to } in transfers {
            transfer.check()?;
            let range = vk::BufferCopy {
                src_offset: from.offset() as u64,
                dst_offset: to.offset() as u64,
                size: from.len() as u64,
            };
            by_buffers.entry([self.device.resolve(from)?.raw, self.device.resolve(to)?.raw]).or_default().push(range);
        }
        for ([from, to], ranges) in by_buffers {
            // SAFETY: all ranges lie in buffers of this device, and no source overlaps its destination.
            unsafe { self.device.raw.cmd_copy_buffer(self.raw, from, to, &ranges) };
        }
        Ok(())
    }

    /// Makes all later kernels and copies wait for all earlier ones.
    pub fn barrier(&self) {
        self.dependency((WORK, WRITES), (WORK, WRITES | Access::SHADER_READ | Access::TRANSFER_READ));
    }

    /// The same, and they see what the host has written since they were submitted.
    pub fn opening_barrier(&self) {
        let earlier = (WORK | Stage::HOST, WRITES | Access::HOST_WRITE);
        self.dependency(earlier, (WORK, WRITES | Access::SHADER_READ | Access::TRANSFER_READ));
    }

    /// A fence alone does not make written bytes visible to the host.
    pub fn publish(&self) {
        self.dependency((WORK, WRITES), (Stage::HOST, Access::HOST_READ));
    }

    /// The same on a queue that may only copy.
    pub fn publish_copies(&self) {
        self.dependency((Stage::TRANSFER, Access::TRANSFER_WRITE), (Stage::HOST, Access::HOST_READ));
    }

    fn dependency(&self, from: (Stage, Access), to: (Stage, Access)) {
        let barrier = vk::MemoryBarrier::default().src_access_mask(from.1).dst_access_mask(to.1);
        // SAFETY: the buffer is recording, on a queue that has these stages.
        unsafe {
            self.device.raw.cmd_pipeline_barrier(self.raw, from.0, to.0, Default::default(), &[barrier], &[], &[])
        };
    }
}
