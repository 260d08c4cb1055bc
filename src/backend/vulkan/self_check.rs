//! Holds every kernel variant against the CPU, and tries each rung of the import ladder.

use std::{collections::BTreeSet, io::Write};

use super::{VulkanBackend, variants::Variant};
use crate::{
    Error, HostRegion, Result,
    backend::{
        Backend, Buffer, Transfer,
        check::{Case, Coverage, Data, Fixture},
        conformance::{Check, CheckOptions},
        cpu::CpuBackend,
        import_confirmed, region_alignment,
    },
    units::MIB,
};

impl VulkanBackend {
    /// Tries the import ladder, and then runs every variant of every kernel against the CPU.
    /// `report` hears of each outcome as it comes.
    pub fn check(&self, options: &CheckOptions, mut report: impl FnMut(Check)) -> Result<()> {
        if "import".contains(&options.filter) {
            self.check_imports(&mut report)?;
        }
        options.cases()?.iter().try_for_each(|case| self.check_case(case, &mut report))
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
            let program = self.compile_with(&fixture, hardware, &mut |problem| {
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
            let found = program.and_then(|mut program| fixture.run(&mut *program));
            let check = Check::judge(case, found, &expected, tolerance(case, &used))?;
            report(Check { variant: Vec::from_iter(used.iter().map(Variant::to_string)).join("; "), ..check });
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
    // The errors of products in a row add up like a random walk.
    let growth = (case.factors().len().max(1) as f32).sqrt();
    variants.into_iter().map(|variant| variant.tolerance() * growth).fold(case.tolerance(), f32::max)
}
