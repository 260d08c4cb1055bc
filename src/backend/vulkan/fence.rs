//! A fence that its owner reuses, and that any thread which wants the work's results may wait for.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use ash::vk;
use parking_lot::RwLock;

use super::device::Device;
use crate::{Result, host};

pub(super) struct Fence {
    device: Arc<Device>,
    raw: vk::Fence,
    /// Whether a submission will signal it, or has. Vulkan forbids a wait during a reset or a submission,
    /// so those hold the lock for writing.
    is_submitted: RwLock<bool>,
}

impl Fence {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the default description is valid. Dropping the value destroys the fence.
        let raw = unsafe { device.raw.create_fence(&Default::default(), None) };
        let raw = raw.map_err(device.failed("creating a fence"))?;
        Ok(Arc::new(Self { device: device.clone(), raw, is_submitted: RwLock::new(false) }))
    }

    /// Resets the fence and gives it to `submit`. Waits that begin meanwhile are for that new work.
    ///
    /// # Safety
    /// Its earlier work must be done, and `submit` must submit it if and only if it succeeds.
    pub unsafe fn reuse<T>(&self, submit: impl FnOnce(vk::Fence) -> Result<T>) -> Result<T> {
        let mut is_submitted = self.is_submitted.write();
        *is_submitted = false;
        // SAFETY: no work uses the fence, and no thread waits for it.
        unsafe { self.device.raw.reset_fences(&[self.raw]) }.map_err(self.device.failed("submitting work"))?;
        let submitted = submit(self.raw)?;
        *is_submitted = true;
        Ok(submitted)
    }

    /// Whether the work is still running after `timeout`. A failure ends it too, and `wait` reports that.
    pub fn outlasts(&self, timeout: Duration) -> bool {
        self.wait_up_to(timeout.as_nanos() as u64) == Err(vk::Result::TIMEOUT)
    }

    fn wait_up_to(&self, nanoseconds: u64) -> ash::prelude::VkResult<()> {
        let is_submitted = self.is_submitted.read();
        if !*is_submitted {
            return Ok(());
        }
        // SAFETY: the fence was submitted. A driver must end the wait even if the device is lost.
        unsafe { self.device.raw.wait_for_fences(&[self.raw], true, nanoseconds) }
    }
}

impl host::Fence for Fence {
    fn wait(&self) -> Result<()> {
        self.wait_up_to(u64::MAX).map_err(self.device.failed("running work"))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the commands that own it wait for their work before they let go of it.
        unsafe { self.device.raw.destroy_fence(self.raw, None) };
    }
}
