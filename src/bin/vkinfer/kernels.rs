//! `vkinfer kernels`

use anyhow::Result;
use serde::Serialize;
use vkinfer::{
    DType,
    backend::{
        Backend,
        vulkan::{self},
    },
    internal::{self, gpu::KernelStatistics},
};

use crate::{
    args::{DeviceArgs, FormatArgs},
    terminal::{self, out, row},
};

/// A driver gives dozens of figures. The table shows those whose names contain one of these.
const HEADLINES: [&str; 8] =
    ["vgprs", "register", "spill", "scratch", "lds size", "shared", "subgroups per", "code size"];

#[derive(clap::Args)]
pub struct Args {
    /// Only the kernels whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    #[command(flatten)]
    formats: FormatArgs,
    /// Also the variants that only `tune` would choose
    #[arg(long)]
    all: bool,
    /// Print each kernel's machine code, where the driver gives it
    #[arg(long)]
    assembly: bool,
    /// Print JSON, with every figure
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceArgs,
}

#[derive(Serialize)]
struct Report {
    device: String,
    kernels: Vec<KernelStatistics>,
}

pub fn main(args: Args) -> Result<()> {
    let mut options = args.devices.options();
    internal::gpu::keep_statistics(&mut options);
    let mut reports = Vec::new();
    for gpu in vulkan::open(&options)? {
        let mut kernels =
            internal::gpu::kernel_statistics(&gpu, args.formats.dtypes.as_deref().unwrap_or(DType::ALL), args.all)?;
        kernels.retain(|it| it.kernel.contains(&args.filter));
        kernels.iter_mut().filter(|_| !args.assembly).for_each(|it| it.assembly.clear());
        reports.push(Report { device: gpu.capabilities().name.clone(), kernels });
    }
    if args.json { terminal::json(&reports) } else { reports.iter().try_for_each(print) }
}

fn print(Report { device, kernels }: &Report) -> Result<()> {
    out!("{}", terminal::escape(device))?;
    let names = kernels.iter().take(1).flat_map(|it| &it.statistics).map(|(name, _)| name.as_str());
    let is_headline = |name: &str| HEADLINES.iter().any(|it| name.contains(it)) && !name.starts_with("pre-");
    let names = Vec::from_iter(names.filter(|name| is_headline(&name.to_lowercase())));
    let rows = kernels.iter().map(|it| {
        let figure =
            |name| it.statistics.iter().find(|(known, _)| known == name).map_or("-".into(), |it| it.1.to_string());
        let name = format!("{}{}", it.kernel, if it.default { "" } else { " (tuned only)" });
        [row![name, it.batch, it.workgroup], names.iter().map(|&name| figure(name)).collect()].concat()
    });
    terminal::table(&[&["kernel", "batch", "workgroup"], &names[..]].concat(), rows)?;
    for it in kernels.iter().filter(|it| !it.assembly.is_empty()) {
        out!("\n; {}, batch {}\n{}", it.kernel, it.batch, terminal::escape(&it.assembly))?;
    }
    Ok(())
}
