//! Measures what the processors can reach at all, to set the kernels' rates against.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use super::{
    CpuBackend,
    kernels::{Isa, peaks},
};
use crate::{HostRegion, Result, backend::Ceilings, host::os, units::MIB};

impl CpuBackend {
    /// Measures the machine with all of this backend's threads, for about a second.
    pub(crate) fn ceilings(&self) -> Result<Ceilings> {
        // Far more than any cache holds.
        let region = HostRegion::allocate((os::available_memory() / 4).clamp(MIB, 1024 * MIB), 1)?;
        let (isa, bytes) = (Isa::best(), &mut *region.write()?);
        let count = bytes.len().div_ceil(MIB);
        Ok(self.workers.run(|team| {
            // Pages that nothing has written are all one page of zeros.
            team.each(count, bytes.chunks_mut(MIB), |share| share.fill(1));
            let read_bytes_per_second = best_rate(|| {
                team.each(count, bytes.chunks(MIB), |share| peaks::read(isa, share));
                bytes.len()
            });
            let flops = best_rate(|| {
                let (shares, operations) = (32 * team.threads, AtomicUsize::new(0));
                team.each(shares, 0..shares, |_| {
                    _ = operations.fetch_add(peaks::multiply(isa, 1 << 16), Ordering::Relaxed)
                });
                operations.into_inner()
            });
            Ceilings { read_bytes_per_second, flops }
        }))
    }
}

/// `work` returns how much it did.
fn best_rate(work: impl Fn() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64()
    };
    (0..5).map(rate).fold(0.0, f64::max)
}
