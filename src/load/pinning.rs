//! Decides how much of the weights in host memory a device should import.

use std::time::Duration;

use super::{Routes, windows::Imported};
use crate::{
    PinMode, Result,
    backend::{Buffer, latency::submission_time},
    graph::Weight,
    host::os,
    plan::{DevicePlacement, Placement, Rung},
};

/// Some drivers walk every imported page at each submission. Pinning may add this much to one.
const TOLERATED_DELAY: Duration = Duration::from_micros(300);

pub(crate) struct Pinning {
    pin: PinMode,
    ram_left: usize,
    exceeds_ram: bool,
    /// The first reason for which something is not pinned.
    pub shortfall: Option<String>,
}

impl Pinning {
    pub fn new(pin: PinMode, placement: &Placement) -> Self {
        let ram_left = if placement.host_bytes() == 0 { 0 } else { os::available_memory() / 8 * 7 };
        Self { pin, ram_left, exceeds_ram: placement.host_bytes() > ram_left, shortfall: None }
    }

    pub fn fall_short(&mut self, reason: impl ToString) {
        self.shortfall.get_or_insert_with(|| reason.to_string());
    }

    /// The device's weights in RAM: those to pin, and the others.
    pub fn divide(&mut self, placed: &DevicePlacement, rung: Rung, routes: &Routes<'_>) -> (Vec<Weight>, Vec<Weight>) {
        let takes_ram = rung != Rung::InPlace || !(routes.is_all_in_memory() || placed.lives_on_host());
        let in_ram = Vec::from_iter(placed.in_ram().copied());
        let (mut allowed, reason) = match self.pin {
            // A device that works on host memory has nothing to stage into.
            _ if placed.lives_on_host() && !takes_ram => (usize::MAX, ""),
            PinMode::Off if !placed.lives_on_host() => return (Vec::new(), in_ram),
            PinMode::Auto if takes_ram && self.exceeds_ram => (0, "they are larger than the free RAM"),
            PinMode::Auto => (placed.backend().free_host_memory(), "the driver's budget for host memory is spent"),
            _ if takes_ram => (self.ram_left, "they are larger than the free RAM"),
            _ => (usize::MAX, ""),
        };
        let fitting = in_ram
            .iter()
            .take_while(|weight| allowed.checked_sub(weight.bytes()).inspect(|&left| allowed = left).is_some());
        let (pinned, others) = in_ram.split_at(fitting.count());
        self.ram_left = self.ram_left.saturating_sub(pinned.iter().map(Weight::bytes).sum());
        if !others.is_empty() {
            self.fall_short(reason);
        }
        (pinned.to_vec(), others.to_vec())
    }

    /// Runs `import`, and drops its result if submissions that use it are much slower.
    pub(super) fn unless_costly(
        &self,
        placed: &DevicePlacement,
        import: impl FnOnce() -> Result<Imported>,
    ) -> Result<Trial> {
        if self.pin != PinMode::Auto || placed.lives_on_host() {
            return import().map(Trial::Kept);
        }
        let before = submission_time(placed.backend(), &[])?;
        let imported = import()?;
        let buffers = imported.shards.iter().map(|(_, shard)| shard.buffer.clone()).filter(Buffer::is_pinned);
        let after = submission_time(placed.backend(), &Vec::from_iter(buffers))?;
        if after > 2 * before + TOLERATED_DELAY {
            return Ok(Trial::Costly(format!(
                "importing its weights slowed each submission from {before:.0?} to {after:.0?}"
            )));
        }
        Ok(Trial::Kept(imported))
    }
}

pub(super) enum Trial {
    Kept(Imported),
    /// With the figures.
    Costly(String),
}
