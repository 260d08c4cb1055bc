//! Measures what the device can reach at all, to set the kernels' rates against.

use std::time::Instant;

use super::{
    VulkanBackend,
    kernel::{Constant, Dispatch, Kernel, parameters},
    program::Recording,
    schedule::Command,
};
pub use crate::backend::Ceilings;
use crate::{
    Result,
    backend::{Backend, Transfer},
    units::MIB,
};

/// Loads of 16 bytes, and multiply-adds, in one round of one invocation of ceiling.comp.
const LOADS: usize = 8;
const MULTIPLY_ADDS: usize = 256;

impl VulkanBackend {
    /// Measures the device, for about a second.
    #[doc(hidden)]
    pub fn ceilings(&self) -> Result<Ceilings> {
        let hardware = self.device.physical.hardware;
        let workgroup = hardware.workgroup(256) as usize;
        // As large as can be, so that little of it stays in the device's cache.
        let bytes = self.capabilities.max_binding.min(512 * MIB).min(self.free_memory() / 2).max(MIB) / MIB * MIB;
        let (data, out) = (self.allocate(bytes)?, self.allocate(16)?);
        let ones = self.allocate_host(MIB)?;
        ones.host()?.write()?.fill(1);
        let fill = (0..bytes / MIB).map(|index| Transfer::new(ones.clone(), &data.slice(index * MIB, MIB)?));
        self.copy(&fill.collect::<Result<Vec<_>>>()?)?.wait()?;

        let dispatch = |multiply: bool, groups, rounds: usize| {
            let kernel = Kernel::new("ceiling", workgroup as u32).with(Constant::Operation, multiply);
            Dispatch::new(kernel, groups, parameters![rounds], vec![data.clone()], vec![out.clone()])
        };
        let invocations = 16 * hardware.busy_invocations();
        let reading = self.best_time(dispatch(false, bytes / (16 * LOADS * 4 * workgroup), 4))?;
        let multiplying = self.best_time(dispatch(true, invocations / workgroup, 128))?;
        Ok(Ceilings {
            read_bytes_per_second: bytes as f64 / reading,
            flops: (2 * MULTIPLY_ADDS * 128 * invocations) as f64 / multiplying,
        })
    }

    /// Seconds for one dispatch, from runs that are long enough to hide the cost of submitting.
    fn best_time(&self, dispatch: Dispatch) -> Result<f64> {
        let time = |repeats: usize| {
            let mut recording = Recording::new(self, vec![Command::Dispatch(dispatch.clone()); repeats])?;
            let run = |_| {
                let start = Instant::now();
                recording.submit().and_then(|()| recording.wait()).map(|()| start.elapsed().as_secs_f64())
            };
            (0..3).map(run).try_fold(f64::INFINITY, |best, seconds| Ok(best.min(seconds? / repeats as f64)))
        };
        let once: Result<f64> = time(1);
        time(((0.05 / once?) as usize).clamp(1, 256))
    }
}
