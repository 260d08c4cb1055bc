//! `vkinfer report`
//!
//! Each part runs in a process of its own (`child`), so that a driver that crashes or hangs costs only
//! that part. There it measures (`parts`, `models`), and prints what it finds at once.

mod child;
mod models;
mod parts;
mod text;

use std::{
    env::consts::{ARCH, OS},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::Value;
use vkinfer::internal::available_memory;

use self::child::{Outcome, Status};
use crate::{args::DeviceArgs, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The time that it may take; what has not ended by then is cut short
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Run only this part, in this process, and print its findings as lines of JSON
    #[arg(long, hide = true)]
    part: Option<Part>,
    #[command(flatten)]
    devices: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Part {
    Devices,
    Properties,
    Imports,
    Ceilings,
    Exchange,
    Load,
    Dense,
    Mixture,
    Check,
    Kernels,
}

impl Part {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Whether it is a long list, any start of which is worth having.
    fn is_open_ended(self) -> bool {
        matches!(self, Self::Check | Self::Kernels)
    }
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    system: String,
    cores: usize,
    free_ram_bytes: usize,
    seconds: f64,
    parts: Vec<Section>,
}

#[derive(Serialize)]
struct Section {
    part: Part,
    /// Their indices.
    devices: Vec<u64>,
    #[serde(flatten)]
    outcome: Outcome,
}

pub fn main(args: Args) -> Result<()> {
    let limit = Duration::from_secs(args.seconds);
    if let Some(part) = args.part {
        return parts::run(part, &args.devices.options(), limit);
    }
    let start = Instant::now();
    // Killing the last part, and printing, take a moment too.
    let left = || limit.mul_f64(0.98).saturating_sub(start.elapsed());
    // The parts share compiled kernels here, and start from none: the report shows a first contact.
    let folder = tempfile::tempdir().map_err(|error| anyhow!("{error}; set TMPDIR to a folder that can be written"))?;
    let listing = child::run(Part::Devices, &args.devices, left() / 2, folder.path())?;
    let selected = selected(&listing);
    let mut sections = vec![Section { part: Part::Devices, devices: Vec::new(), outcome: listing }];

    let schedule = schedule(&selected);
    for (done, (part, devices)) in schedule.iter().cloned().enumerate() {
        // Most parts end early, and leave their time to the open-ended ones, which come last.
        let share = if part.is_open_ended() { schedule.len() - done } else { 3 };
        let list = Vec::from_iter(devices.iter().map(u64::to_string)).join(",");
        terminal::note(format_args!("[{}/{}] {} on device {list}", done + 1, schedule.len(), part.name()));
        let flags = DeviceArgs { device: Some(list), ..args.devices };
        let outcome = child::run(part, &flags, left() / share as u32, folder.path())?;
        sections.push(Section { part, devices, outcome });
    }

    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        system: format!("{OS} {ARCH}"),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        free_ram_bytes: available_memory(),
        seconds: start.elapsed().as_secs_f64(),
        parts: sections,
    };
    if args.json { terminal::json(&report) } else { text::print(&report) }?;
    for Section { part, outcome, .. } in report.parts.iter().filter(|it| it.outcome.status == Status::Failed) {
        tracing::warn!("the part {} failed: {}", part.name(), outcome.messages.last().map_or("", String::as_str));
    }
    ensure!(!selected.is_empty(), "there is no Vulkan device to report on; install your GPU's driver, or see --device");
    Ok(())
}

/// The indices of the devices that the listing selects.
fn selected(listing: &Outcome) -> Vec<u64> {
    let devices = listing.results.get("devices").and_then(Value::as_array).into_iter().flatten();
    devices.filter(|device| device["selected"] == true).filter_map(|device| device["index"].as_u64()).collect()
}

/// Every device has a part before any has the next, so that a lack of time costs them alike.
fn schedule(devices: &[u64]) -> Vec<(Part, Vec<u64>)> {
    let mut schedule = Vec::new();
    for &part in Part::value_variants() {
        match part {
            Part::Devices => {}
            Part::Exchange => schedule.extend(devices.windows(2).map(|pair| (part, pair.to_vec()))),
            _ => schedule.extend(devices.iter().map(|&device| (part, vec![device]))),
        }
    }
    schedule
}
