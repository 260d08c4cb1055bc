//! A timeline semaphore: a counter that a device or the host raises, and that either can wait for.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Instant};

use ash::vk;

use super::{commands::Waiter, device::Device};
use crate::Result;

/// Its owner waits for all work that uses it before dropping it.
pub(super) struct Semaphore {
    device: Arc<Device>,
    raw: vk::Semaphore,
    /// The highest value that has been handed out.
    last: u64,
}

/// A value of a semaphore.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub semaphore: vk::Semaphore,
    pub value: u64,
}

impl Semaphore {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: every device of Vulkan 1.2 has the feature, and it is enabled.
        let raw = unsafe { device.raw.create_semaphore(&info, None) }.map_err(device.failed("creating a semaphore"))?;
        Ok(Self { device: device.clone(), raw, last: 0 })
    }

    pub fn next_point(&mut self) -> Point {
        self.last += 1;
        Point { semaphore: self.raw, value: self.last }
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: no work that uses it is in flight.
        unsafe { self.device.raw.destroy_semaphore(self.raw, None) };
    }
}

impl Device {
    /// # Safety
    /// The semaphore must be alive and below the point, and no submitted work may signal it.
    pub unsafe fn signal(&self, Point { semaphore, value }: Point) -> Result<()> {
        let info = vk::SemaphoreSignalInfo::default().semaphore(semaphore).value(value);
        // SAFETY: as the caller promises.
        unsafe { self.raw.signal_semaphore(&info) }.map_err(self.failed("running work"))
    }

    /// Returns once all `points` are reached. It polls for them until `polling_end`.
    ///
    /// # Safety
    /// There must be some, and their semaphores must be alive.
    pub unsafe fn reach(&self, points: &[Point], polling_end: Instant) -> Result<()> {
        let (semaphores, values): (Vec<_>, Vec<_>) = points.iter().map(|it| (it.semaphore, it.value)).unzip();
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: as the caller promises. A driver must end the wait even if the device is lost.
        let wait = |nanoseconds: u64| unsafe { self.raw.wait_semaphores(&info, nanoseconds) };
        let waiter = Waiter::new();
        let is_reached = std::cell::Cell::new(false);
        waiter.poll(polling_end, || {
            let outcome = wait(0);
            is_reached.set(outcome.is_ok());
            outcome == Err(vk::Result::TIMEOUT)
        });
        if is_reached.get() { Ok(()) } else { wait(u64::MAX).map_err(self.failed("running work")) }
    }
}
