//! `vkinfer check`

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use vkinfer::{
    backend::vulkan::{self, Check, CheckOptions, Validation},
    internal::{self, Size},
};

use crate::{
    args::{DeviceArgs, FormatArgs},
    terminal::{self, out},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only the cases whose name contains this, such as Q4_K or attention
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    #[command(flatten)]
    formats: FormatArgs,
    /// Run most formats in only two kernels
    #[arg(long)]
    quick: bool,
    /// List the kernels that pass, too
    #[arg(long)]
    all: bool,
    /// Run under the Khronos validation layer, and count its messages as failures
    #[arg(long)]
    validate: bool,
    #[command(flatten)]
    devices: DeviceArgs,
}

pub fn main(args: Args) -> Result<()> {
    let mut options = args.devices.options();
    options.validation = args.validate.then(Validation::default);
    let gpus = vulkan::open(&options)?;
    out!("vkinfer {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION"))?;
    let mut wanted = CheckOptions::default();
    (wanted.filter, wanted.dtypes, wanted.quick) = (args.filter.clone(), args.formats.dtypes, args.quick);
    let (mut passed, mut failed) = (0, 0);
    for gpu in gpus {
        let info = gpu.info();
        let title = format!(
            "device {}: {} ({}, {}), {}",
            info.index,
            info.name,
            info.device_type,
            Size(info.memory_bytes),
            info.driver
        );
        out!("\n{}\n  {}", terminal::escape(&title), internal::gpu::features(&gpu))?;
        for avoided in internal::gpu::avoided_features(&gpu) {
            out!("  runs without {avoided}")?;
        }
        let spinner = indicatif::ProgressBar::new_spinner();
        let mut printed = Ok(());
        gpu.check(&wanted, |Check { case, variant, passed: ok, detail, .. }| {
            *if ok { &mut passed } else { &mut failed } += 1;
            if printed.is_ok() && (args.all || !ok || case == "import") {
                printed =
                    spinner.suspend(|| out!("  {} {case} [{variant}]: {detail}", if ok { "ok  " } else { "FAIL" }));
            }
            spinner.set_message(case);
        })?;
        spinner.finish_and_clear();
        printed?;
    }
    for message in options.validation.iter().flat_map(Validation::take_messages) {
        out!("  FAIL validation: {message}")?;
        failed += 1;
    }
    ensure!(passed + failed > 0, "no case matches --filter {:?}; --all lists their names", args.filter);
    out!("\n{passed} passed, {failed} failed")?;
    ensure!(failed == 0, "some checks failed; update the driver, and if they still fail, report the text above");
    Ok(())
}
