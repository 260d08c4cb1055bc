//! Tests that a [`Backend`] keeps [the contract](super#the-contract), with the table of cases that vkinfer's
//! own kernels must pass.
//!
//! ```
//! use vkinfer::backend::{conformance, cpu::CpuBackend};
//!
//! let mut options = conformance::CheckOptions::default();
//! options.filter = "rope".into();
//! conformance::check(&CpuBackend::new(), &options, |check| assert!(check.passed, "{check:?}"))?;
//! # Ok::<(), vkinfer::Error>(())
//! ```

use super::{
    Backend,
    check::{self, Case, Data, Fixture, deviation},
    cpu::CpuBackend,
};
use crate::{DType, Error, Result, graph::Weight};

/// A product may round its inputs: to half precision or, for quantised weights, to 8 bits.
const FLOAT_PRODUCT_TOLERANCE: f32 = 5e-3;
const QUANTISED_PRODUCT_TOLERANCE: f32 = 3e-2;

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

impl CheckOptions {
    pub(super) fn cases(&self) -> Result<Vec<Case>> {
        let mut cases = check::table(self.dtypes.as_deref().unwrap_or(DType::ALL), self.quick)?;
        cases.retain(|case| case.name.contains(&self.filter));
        Ok(cases)
    }
}

/// The outcome of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was computed.
    pub case: String,
    /// With which kernels, if that is known.
    pub variant: String,
    /// Whether the result was right. An import that the driver refuses passes: loading copes.
    pub passed: bool,
    /// The error that was measured, or what went wrong.
    pub detail: String,
}

impl Check {
    /// Only a lost device is an error, since no later case could run.
    pub(super) fn judge(case: &Case, found: Result<Vec<f32>>, expected: &[f32], allowed: f32) -> Result<Self> {
        let (passed, detail) = match found {
            Ok(found) => {
                let error = deviation(&found, expected);
                (error <= allowed, format!("error {error:.1e}, allowed {allowed:.1e}"))
            }
            Err(error @ Error::DeviceLost { .. }) => return Err(error),
            Err(error) => (false, error.to_string()),
        };
        Ok(Self { case: case.name.clone(), variant: String::new(), passed, detail })
    }
}

/// Runs each case that `backend` says it supports, and compares the result with that of
/// [`CpuBackend::reference`]. `report` hears of each outcome as it comes.
///
/// The cases have awkward sizes, matrices in shards at odd addresses, and NaN in all memory that should not be
/// read. A case also fails if it writes past a buffer.
pub fn check(backend: &dyn Backend, options: &CheckOptions, mut report: impl FnMut(Check)) -> Result<()> {
    for case in options.cases()?.iter().filter(|case| supports(backend, case)) {
        let data = Data::new(case);
        let expected = Fixture::new(&CpuBackend::reference(), case, &data)?.run_default()?;
        let found = Fixture::new(backend, case, &data).and_then(|fixture| {
            let mut program = fixture.compile()?;
            // The second run shows a program that keeps something from the first.
            fixture.run(&mut *program)?;
            fixture.run(&mut *program)
        });
        report(Check::judge(case, found, &expected, tolerance(case))?);
    }
    Ok(())
}

fn supports(backend: &dyn Backend, case: &Case) -> bool {
    (case.spans.is_empty() || backend.supports_batches())
        && backend.supports_cache(case.cache_type)
        && case.graph.nodes().iter().all(|node| backend.supports_op(&node.op))
}

fn tolerance(case: &Case) -> f32 {
    let of_matrix = |matrix: Weight| match matrix.dtype.is_float() {
        true => FLOAT_PRODUCT_TOLERANCE,
        false => QUANTISED_PRODUCT_TOLERANCE,
    };
    case.factors().into_iter().map(of_matrix).fold(case.tolerance(), f32::max)
}
