//! Estimates how fast a placement runs, from the bytes that it reads and the speeds at which it can read them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{
    DevicePlacement, Sizes, Speeds,
    estimate::{Item, Kind, MemoryEstimate},
};
use crate::{HostCompute, graph::Weight};

/// Plans are compared by an agent's turn: a prompt of so many tokens, and a reply of so many.
const PROMPT: usize = 4096;
const REPLY: usize = 512;

/// A middling card on PCIe 3, beside two channels of DDR4.
const ASSUMED: Speeds = Speeds { vram: 400e9, bus: 12e9, ram: 40e9 };
/// Far beyond any card's.
const FASTEST_VRAM: f64 = 1e14;
/// Operations of a prompt that a GPU does in the time that it takes to read a byte, and that a CPU does.
const GPU_OPERATIONS_A_BYTE: f64 = 60.0;
const CPU_OPERATIONS_A_BYTE: f64 = 12.0;
/// Seconds for the barriers of a block, for those that a look into a cache adds, and for a visit to the host.
const BLOCK: f64 = 15e-6;
const LOOK_UP: f64 = 12e-6;
const ROUND_TRIP: f64 = 50e-6;

/// How fast a plan should run one sequence of about 4,096 positions. It is worked out, and not measured.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct SpeedEstimate {
    /// Tokens a second, without drafts.
    pub decode_tps: f64,
    /// Tokens a second of a prompt.
    pub prefill_tps: f64,
    /// Whether it rests on measured speeds of these devices' memories. If not, it assumes a middling card's.
    pub is_measured: bool,
}

impl SpeedEstimate {
    pub(super) fn seconds_a_turn(&self) -> f64 {
        PROMPT as f64 / self.prefill_tps + REPLY as f64 / self.decode_tps
    }
}

pub(super) fn estimate(
    devices: &[(&MemoryEstimate<'_>, &DevicePlacement)],
    sizes: Sizes,
    is_tensor_split: bool,
    compute: HostCompute,
) -> SpeedEstimate {
    let clocks = Vec::from_iter(devices.iter().map(|&(estimate, placed)| Clock::new(estimate, placed, sizes, compute)));
    let sum = |seconds: fn(&Clock<'_>) -> f64| clocks.iter().map(seconds).sum::<f64>();
    let slowest = |seconds: fn(&Clock<'_>) -> f64| clocks.iter().map(seconds).fold(0.0, f64::max);
    let steps = PROMPT.div_ceil(sizes.batch) as f64;
    let (token, prompt) = if is_tensor_split {
        let network = &devices[0].1.network;
        let exchanges = network.blocks().filter(|block| block.all_reduce.is_some()).count() as f64;
        // Each device writes its part of a row, and reads all parts.
        let bytes = (4 * network.width() * (1 + devices.len())) as f64;
        let row = bytes * slowest(|clock| clock.speeds.bus.recip());
        let exchange = |rows: usize| exchanges * (ROUND_TRIP + rows as f64 * row);
        (slowest(|it| it.token()) + exchange(1), steps * (slowest(|it| it.prompt_step()) + exchange(sizes.batch)))
    } else {
        let hand_overs = (devices.len() - 1) as f64 * ROUND_TRIP;
        (sum(|it| it.token()) + hand_overs, sum(|it| it.prompt_step()) + (steps - 1.0) * slowest(|it| it.prompt_step()))
    };
    SpeedEstimate {
        decode_tps: token.recip(),
        prefill_tps: steps * sizes.batch as f64 / prompt,
        is_measured: devices.iter().all(|(_, placed)| credible_speeds(placed).is_some()),
    }
}

/// A card reads its own memory several times as fast as the host's. Other figures timed something else, such as a
/// busy machine or a simulator, and would make VRAM look worthless, or the bus free.
fn credible_speeds(placed: &DevicePlacement) -> Option<Speeds> {
    placed.budget.speeds.filter(|it| placed.is_unified() || (2.0 * it.bus..FASTEST_VRAM).contains(&it.vram))
}

/// Seconds on one device.
struct Clock<'a> {
    placed: &'a DevicePlacement,
    /// The matrices and experts.
    items: Vec<&'a Item>,
    sizes: Sizes,
    speeds: Speeds,
    compute: HostCompute,
}

impl<'a> Clock<'a> {
    fn new(estimate: &'a MemoryEstimate<'_>, placed: &'a DevicePlacement, sizes: Sizes, compute: HostCompute) -> Self {
        let unknown = if placed.is_unified() { Speeds { vram: ASSUMED.ram, ..ASSUMED } } else { ASSUMED };
        let Speeds { vram, bus, ram } = credible_speeds(placed).unwrap_or(unknown);
        let speeds = Speeds { vram, bus: if placed.is_unified() { vram } else { bus }, ram: ram.min(vram) };
        let items = estimate.used_in(&placed.sections).filter(|item| matches!(item.kind, Kind::Matrix | Kind::Experts));
        Self { placed, items: items.collect(), sizes, speeds, compute }
    }

    fn token(&self) -> f64 {
        let Speeds { vram, bus, ram } = self.speeds;
        let mut seconds = self.keys_and_values();
        for item in &self.items {
            let bytes = item.bytes as f64 * used_share(item);
            if !self.placed.hosts(item.weights[0]) {
                seconds += bytes / vram;
                continue;
            }
            // Some experts are wanted far more often than others. This fits a trained mixture on real text.
            let missed = bytes * self.uncached_share(item).powi(2);
            let (across_bus, on_cpu) = (missed / bus, missed / ram + ROUND_TRIP);
            seconds += match self.compute {
                HostCompute::Gpu => across_bus,
                HostCompute::Cpu => on_cpu,
                HostCompute::Auto => across_bus.min(on_cpu),
            };
            seconds += if missed < bytes { (bytes - missed) / vram + LOOK_UP } else { 0.0 };
        }
        seconds + BLOCK * BTreeSet::from_iter(self.items.iter().map(|item| item.block)).len() as f64
    }

    /// Copies run beside products, so the slower of the two counts.
    fn prompt_step(&self) -> f64 {
        let head = self.placed.network.head();
        let in_layers = || self.items.iter().filter(|item| item.section != head);
        let weights =
            |item: &Item| item.weights.iter().map(|Weight { rows, columns, .. }| rows * columns).sum::<usize>();
        let operations: f64 = in_layers().map(|item| 2.0 * weights(item) as f64 * used_share(item)).sum();
        let operations_a_byte = if self.placed.lives_on_host() { CPU_OPERATIONS_A_BYTE } else { GPU_OPERATIONS_A_BYTE };
        let products = self.sizes.batch as f64 * operations / (operations_a_byte * self.speeds.vram);
        let hosted = in_layers().filter(|item| self.placed.hosts(item.weights[0]));
        let streamed: f64 = hosted.map(|item| item.bytes as f64 * self.uncached_share(item)).sum();
        products.max(streamed / self.speeds.bus) + self.keys_and_values()
    }

    fn keys_and_values(&self) -> f64 {
        let filled = (PROMPT as f64 / self.sizes.context as f64).min(1.0);
        filled
            * (self.placed.cache_bytes as f64 / self.speeds.vram
                + self.placed.host_cache_bytes as f64 / self.speeds.bus)
    }

    fn uncached_share(&self, item: &Item) -> f64 {
        let cached = self.placed.offload.cached_experts;
        item.experts.map_or(1.0, |(experts, _)| 1.0 - cached.min(experts.count) as f64 / experts.count as f64)
    }
}

/// How much of it a token reads.
fn used_share(item: &Item) -> f64 {
    item.experts.map_or(1.0, |(experts, picks)| picks as f64 / experts.total as f64)
}
