//! Measures what it costs to hand work to a device, and results from one device to another.

use std::time::{Duration, Instant};

use super::{Backend, Bindings, Buffer, SharedHost, Step, Transfer, import_confirmed, region_alignment};
use crate::{Error, HostRegion, Result, graph::Builder};

/// The round trip of a tiny copy out of each of `buffers`. A driver may walk only the imports that a
/// submission names.
pub(crate) fn submission_time(backend: &dyn Backend, buffers: &[Buffer]) -> Result<Duration> {
    const BYTES: usize = 2;
    let own = backend.allocate_host(BYTES)?;
    // Slices of one import share its handle.
    let mut sources = vec![&own];
    for buffer in buffers.iter().filter(|buffer| buffer.len() >= BYTES) {
        if !sources.iter().any(|source| source.shares_handle_with(buffer)) {
            sources.push(buffer);
        }
    }
    let target = backend.allocate_host(BYTES * sources.len())?;
    let mut transfers = Vec::new();
    for (index, source) in sources.into_iter().enumerate() {
        transfers.push(Transfer::new(source.slice(0, BYTES)?, &target.slice(index * BYTES, BYTES)?)?);
    }
    best_of(8, || backend.copy(&transfers)?.wait())
}

fn best_of(runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    (0..runs).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        work()?;
        Ok(best.min(start.elapsed()))
    })
}

/// The time of a submission, by the host memory that a device holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SubmissionCosts {
    /// With none.
    pub bare: Duration,
    /// With an import that the submission does not name. `None` if the import was refused.
    pub import_unused: Option<Duration>,
    /// With an import that it reads.
    pub import_used: Option<Duration>,
    /// With as much host memory from the driver, which it reads.
    pub allocated_used: Duration,
}

impl SubmissionCosts {
    /// Measures with `pieces` ranges of host memory, of `bytes` each.
    pub fn measure(backend: &dyn Backend, pieces: usize, bytes: usize) -> Result<Self> {
        let bare = submission_time(backend, &[])?;
        let import = |_| {
            let region = HostRegion::allocate(bytes, region_alignment([backend]))?;
            // Pages that were never written cost a driver less than weights do.
            region.write()?.fill(1);
            import_confirmed(backend, &region)
        };
        let (import_unused, import_used) = match (0..pieces).map(import).collect::<Result<Vec<_>>>() {
            Ok(imports) => (Some(submission_time(backend, &[])?), Some(submission_time(backend, &imports)?)),
            Err(Error::ImportRefused { .. }) => (None, None),
            Err(error) => return Err(error),
        };
        let allocated = (0..pieces).map(|_| backend.allocate_host(bytes)).collect::<Result<Vec<_>>>()?;
        Ok(Self { bare, import_unused, import_used, allocated_used: submission_time(backend, &allocated)? })
    }
}

/// One token's activations, sent from one device to another and back, with a kernel on each.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RoundTrip {
    /// The best of many.
    pub time: Duration,
    /// Whether both devices imported one region. If not, the processor copies between theirs.
    pub shared: bool,
}

impl RoundTrip {
    /// Measures it, and checks what arrives.
    pub fn measure(devices: [&dyn Backend; 2]) -> Result<Self> {
        const WIDTH: usize = 4096;
        const BYTES: usize = 4 * WIDTH;
        let mut builder = Builder::new();
        let x = builder.input(WIDTH);
        builder.scale(x, 2.0);
        let graph = builder.finish()?;

        // Device 0 reads row 0 and writes row 1, which device 1 reads to write row 2.
        let rows = SharedHost::new(&devices, 3 * BYTES, |_| true)?;
        let row = |device: usize, index: usize| rows.views[device].slice(index * BYTES, BYTES);
        let mut programs = Vec::new();
        for (device, backend) in devices.into_iter().enumerate() {
            let scratch = backend.allocate(backend.scratch_bytes(&graph, 1))?;
            let mut bindings = Bindings::new(1, scratch, row(device, device + 1)?);
            bindings.inputs.push(row(device, device)?);
            programs.push(backend.compile(&graph, &bindings)?);
        }
        row(0, 0)?.host()?.write()?.copy_from_slice(bytemuck::cast_slice(&[1f32; WIDTH]));
        let time = best_of(200, || {
            for (device, program) in programs.iter_mut().enumerate() {
                program.submit(Step::new(0, &[]))?;
                program.wait()?;
                rows.relay(device, 1 - device, (device + 1) * BYTES, BYTES)?;
            }
            Ok(())
        })?;
        if *row(0, 2)?.host()?.read()? != *bytemuck::cast_slice::<f32, u8>(&[4f32; WIDTH]) {
            let name = &devices[1].capabilities().name;
            return Err(Error::driver(name, "exchanging activations", "other numbers arrived than were sent"));
        }
        Ok(Self { time, shared: rows.refusals.iter().all(Option::is_none) })
    }
}
