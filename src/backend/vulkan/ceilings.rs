//! Measures what the device can reach at all, to set the kernels' rates against.

use std::time::Instant;

use super::{
    VulkanBackend,
    kernel::{Constant, Dispatch, Kernel, parameters},
    program::Recording,
    schedule::Command,
};
use crate::backend::Ceilings;
use crate::{
    Result,
    backend::{Backend, Buffer, Transfer},
    units::MIB,
};

/// Loads of 16 bytes in one round of one invocation of ceiling.comp.
const LOADS: usize = 8;
/// Multiply-adds in one round of one invocation of ceiling.comp, or of ceiling_integer.comp.
const MULTIPLY_ADDS: usize = 256;
/// Products in one round of one subgroup of matrix_ceiling.glsl.
const MATRIX_PRODUCTS: u32 = 8;

impl VulkanBackend {
    /// Measures the device, for about a second.
    pub(crate) fn ceilings(&self) -> Result<Ceilings> {
        let multiplying = self.ceiling_kernel("ceiling").with(Constant::Operation, true);
        Ok(Ceilings {
            read_bytes_per_second: self.read_speed()?,
            flops: self.operations_per_second(multiplying, MULTIPLY_ADDS, &self.filled(MIB)?)?,
        })
    }

    /// Bytes a second.
    pub(super) fn read_speed(&self) -> Result<f64> {
        // As large as can be, so that little of it stays in the device's cache.
        let bytes = self.capabilities.max_binding.min(512 * MIB).min(self.free_memory() / 2).max(MIB) / MIB * MIB;
        let kernel = self.ceiling_kernel("ceiling").with(Constant::Operation, false);
        let groups = bytes / (16 * LOADS * 4 * self.ceiling_workgroup() as usize);
        let reading =
            Dispatch::new(kernel, groups, parameters![4u32], vec![self.filled(bytes)?], vec![self.allocate(16)?]);
        Ok(bytes as f64 / self.best_time(&reading)?)
    }

    /// Operations a second in each faster kind of arithmetic that the device has, by name.
    pub(crate) fn matrix_ceilings(&self) -> Result<Vec<(&'static str, f64)>> {
        let hardware = self.device.physical.hardware;
        let data = self.filled(MIB)?;
        let mut rates = Vec::new();
        if hardware.integer_dot {
            let kernel = self.ceiling_kernel("ceiling_integer");
            rates.push(("int8 dots", self.operations_per_second(kernel, MULTIPLY_ADDS, &data)?));
        }
        let (Some(units), Some(subgroup)) = (hardware.matrices, hardware.subgroup) else { return Ok(rates) };
        let uses = [
            ("f16 matrices, f32 sums", "ceiling_cooperative", Some(units.k)),
            ("f16 matrices, f16 sums", "ceiling_cooperative_half", units.half_sums.then_some(units.k)),
            ("int8 matrices", "ceiling_cooperative_integer", units.integer_k),
        ];
        for (name, shader, k) in uses {
            let Some(k) = k else { continue };
            let kernel = self
                .ceiling_kernel(shader)
                .in_subgroups(Some(subgroup))
                .with(Constant::MatrixM, units.m)
                .with(Constant::MatrixN, units.n)
                .with(Constant::MatrixK, k);
            let multiply_adds = MATRIX_PRODUCTS * units.m * units.n * k / subgroup;
            rates.push((name, self.operations_per_second(kernel, multiply_adds as usize, &data)?));
        }
        Ok(rates)
    }

    fn ceiling_workgroup(&self) -> u32 {
        self.device.physical.hardware.workgroup(256)
    }

    fn ceiling_kernel(&self, shader: &'static str) -> Kernel {
        Kernel::new(shader, self.ceiling_workgroup())
    }

    /// Whole mebibytes of the device's memory, in which every byte is one.
    fn filled(&self, bytes: usize) -> Result<Buffer> {
        let data = self.allocate(bytes)?;
        let ones = self.allocate_host(MIB)?;
        ones.host()?.write()?.fill(1);
        let fill = (0..bytes / MIB).map(|index| Transfer::new(ones.clone(), &data.slice(index * MIB, MIB)?));
        self.copy(&fill.collect::<Result<Vec<_>>>()?)?.wait()?;
        Ok(data)
    }

    /// For a kernel whose invocations each do `multiply_adds` in a round.
    fn operations_per_second(&self, kernel: Kernel, multiply_adds: usize, data: &Buffer) -> Result<f64> {
        const MOST_ROUNDS: usize = 128;
        let out = self.allocate(16)?;
        let dispatch = |invocations: usize, rounds: usize| {
            let groups = invocations / self.ceiling_workgroup() as usize;
            Dispatch::new(kernel.clone(), groups, parameters![rounds], vec![data.clone()], vec![out.clone()])
        };
        // A slow device gets less work: a small trial tells how much takes it about 50 ms.
        let busy = self.device.physical.hardware.busy_invocations();
        let trial = self.time(&dispatch(busy, 4), 1)?;
        let affordable = (4.0 * 0.05 / trial) as usize;
        let rounds = affordable.clamp(16, MOST_ROUNDS);
        let invocations = busy * (affordable / MOST_ROUNDS).clamp(1, 16);
        Ok((2 * multiply_adds * rounds * invocations) as f64 / self.best_time(&dispatch(invocations, rounds))?)
    }

    /// Seconds for one dispatch, from runs that are long enough to hide the cost of submitting.
    fn best_time(&self, dispatch: &Dispatch) -> Result<f64> {
        let once = self.time(dispatch, 1)?;
        self.time(dispatch, ((0.05 / once) as usize).clamp(1, 256))
    }

    /// The same, from the best of three runs of `repeats` dispatches.
    fn time(&self, dispatch: &Dispatch, repeats: usize) -> Result<f64> {
        let mut recording = Recording::new(self, vec![Command::Dispatch(dispatch.clone()); repeats])?;
        let mut best = f64::INFINITY;
        for _ in 0..3 {
            let start = Instant::now();
            recording.submit()?;
            recording.wait()?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best / repeats as f64)
    }
}
