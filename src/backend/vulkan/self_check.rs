//! Holds every kernel variant against the CPU, and tries each rung of the import ladder.

use std::{collections::BTreeSet, io::Write};

use super::{VulkanBackend, variants::Variant};
use crate::{
    DType, Error, HostRegion, Result,
    backend::{
        Backend, Buffer, CacheType, Transfer,
        check::{self, Case, Coverage, Data, Fixture, deviation},
        cpu::CpuBackend,
        import_confirmed, region_alignment,
    },
    graph::Op,
    units::MIB,
};

/// Which checks to run. By default, all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// Only the cases whose name contains this.
    pub filter: String,
    /// Of the cases for each weight format, only those for these.
    pub dtypes: Option<Vec<DType>>,
    /// Runs most formats in only two kernels, for devices that compile slowly.
    pub quick: bool,
}

/// The outcome of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was computed.
    pub case: String,
    /// With which kernels.
    pub variant: String,
    /// Whether the result was right. An import that the driver refuses passes: loading copes.
    pub passed: bool,
    /// The error that was measured, or what went wrong.
    pub detail: String,
}

impl VulkanBackend {
    /// Tries the import ladder, and then runs every variant of every kernel against the CPU.
    /// `report` hears of each outcome as it comes.
    pub fn check(&self, options: &CheckOptions, mut report: impl FnMut(Check)) -> Result<()> {
        let filter = options.filter.as_str();
        if "import".contains(filter) {
            self.check_imports(&mut report)?;
        }
        let cases = check::table(options.dtypes.as_deref().unwrap_or(DType::ALL), options.quick)?;
        cases.iter().filter(|case| case.name.contains(filter)).try_for_each(|case| self.check_case(case, &mut report))
    }

    fn check_case(&self, case: &Case, report: &mut impl FnMut(Check)) -> Result<()> {
        let data = Data::new(case);
        let expected = Fixture::new(&CpuBackend::reference(), case, &data)?.run_default()?;
        let fixture = Fixture::new(self, case, &data)?;
        let hardware = self.device.physical.hardware;
        // Round `n` takes the `n`th candidate wherever there is a choice.
        let (mut round, mut rounds) = (0, 1);
        while round < rounds {
            let mut used = BTreeSet::new();
            let program = self.compile_with(&case.graph, &fixture.bindings, hardware, &mut |problem| {
                let mut candidates = hardware.candidates(problem);
                match case.coverage {
                    Coverage::Default => candidates.truncate(1),
                    Coverage::EveryKernel => {
                        candidates.sort();
                        candidates.dedup_by_key(|variant| variant.shader());
                        candidates.retain(|it| case.tokens == 1 || !matches!(it, Variant::Vector { .. }));
                    }
                    Coverage::EveryVariant => {}
                }
                rounds = rounds.max(candidates.len());
                used.insert(candidates[round % candidates.len()]);
                candidates[round % candidates.len()]
            });
            let allowed = tolerance(case, &used);
            let (passed, detail) = match program.and_then(|mut program| fixture.run(&mut *program)) {
                Ok(found) => {
                    let error = deviation(&found, &expected);
                    (error <= allowed, format!("error {error:.1e}, allowed {allowed:.1e}"))
                }
                Err(error @ Error::DeviceLost { .. }) => return Err(error),
                Err(error) => (false, error.to_string()),
            };
            let variant = Vec::from_iter(used.iter().map(Variant::to_string)).join("; ");
            report(Check { case: case.name.clone(), variant, passed, detail });
            round += 1;
        }
        Ok(())
    }

    fn check_imports(&self, report: &mut impl FnMut(Check)) -> Result<()> {
        let alignment = region_alignment([self as &dyn Backend]);
        let pattern = Vec::from_iter((0..MIB + 2 * alignment).map(|index| (index % 251) as u8));
        let unwritable = |error| Error::io("a temporary file", error);
        let mut file = tempfile::tempfile().map_err(unwritable)?;
        file.write_all(&pattern).map_err(unwritable)?;
        let import =
            |region: HostRegion| import_confirmed(self, &region.slice(region.aligned_interior(alignment).start, MIB)?);
        let rungs = [
            ("a file mapping", import(HostRegion::map_file(&file, 0, pattern.len()).map_err(unwritable)?)),
            ("the caller's memory", import(HostRegion::from_bytes(pattern.clone()))),
            ("a shared region", import(HostRegion::allocate(MIB, alignment)?)),
            ("the device's own staging", self.allocate_host(MIB)),
        ];
        for (variant, buffer) in rungs {
            let (passed, detail) = match buffer.and_then(|buffer| self.round_trip(&buffer, &pattern[..MIB])) {
                Ok(true) => (true, "works".to_owned()),
                Ok(false) => (false, "the device and the host see different bytes".to_owned()),
                Err(Error::ImportRefused { reason, .. }) => (true, format!("refused: {reason}")),
                Err(error) => (false, error.to_string()),
            };
            report(Check { case: "import".into(), variant: variant.into(), passed, detail });
        }
        Ok(())
    }

    /// Copies a host buffer into the device's memory and back: into itself, if it can be written.
    fn round_trip(&self, buffer: &Buffer, pattern: &[u8]) -> Result<bool> {
        let (host, on_device) = (buffer.host()?, self.allocate(buffer.len())?);
        if host.is_writable() {
            host.write()?.copy_from_slice(pattern);
        }
        let expected = host.read()?.to_vec();
        self.copy(&[Transfer::new(buffer.clone(), &on_device)?])?.wait()?;
        let back = if host.is_writable() { buffer.clone() } else { self.allocate_host(buffer.len())? };
        back.host()?.write()?.fill(0);
        self.copy(&[Transfer::new(on_device, &back)?])?.wait()?;
        Ok(*back.host()?.read()? == *expected)
    }
}

/// The deviation that rounding can explain.
pub(super) fn tolerance<'a>(case: &Case, variants: impl IntoIterator<Item = &'a Variant>) -> f32 {
    let of_op = |op: &Op| match op {
        Op::Input { .. } | Op::TopK { .. } => 0.0,
        // A number that falls the other way when it is cached is off by a whole step of the format.
        Op::Attention { .. } if case.cache_type == CacheType::Q8_0 => 5e-3,
        Op::Attention { .. } if case.cache_type == CacheType::Q4_0 => 3e-2,
        // Vulkan allows its sine this much.
        Op::Attention { .. } | Op::Angles { .. } => 1e-3,
        _ => 2e-5,
    };
    let ops = case.graph.nodes().iter().map(|node| of_op(&node.op));
    let products = case.graph.nodes().iter().filter(|node| matches!(node.op, Op::MatMul { .. })).count()
        + 3 * case.graph.mixtures().count();
    ops.chain(variants.into_iter().map(|it| it.tolerance() * (products.max(1) as f32).sqrt())).fold(0.0, f32::max)
}
