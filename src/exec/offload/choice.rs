//! Under `auto`, moves the experts that a cache misses between the device and the CPU, as the hit rate changes.

use super::caches::Misses;
use crate::tune::HostSpeeds;

/// The weight of the latest step in the running mean.
const RECENCY: f64 = 1.0 / 16.0;
/// The other way must take less than this share of the time, so that a near tie changes nothing.
const CLEAR_GAIN: f64 = 0.8;

pub(super) struct Chooser {
    speeds: HostSpeeds,
    /// That a layer misses in a step.
    bytes: Option<f64>,
}

impl Chooser {
    pub fn new(speeds: HostSpeeds) -> Self {
        Self { speeds, bytes: None }
    }

    /// Hears a step's misses, and returns whether the CPU should compute the next.
    pub fn prefers_cpu(&mut self, misses: &Misses, is_on_cpu: bool) -> bool {
        let latest = misses.bytes as f64 / misses.layers as f64;
        let bytes = self.bytes.map_or(latest, |mean| mean + RECENCY * (latest - mean));
        self.bytes = Some(bytes);
        let HostSpeeds { bus, cpu, round_trip } = self.speeds;
        let across_bus = bytes / bus;
        // The device must wait for the host in every layer, even where nothing is missed.
        let on_cpu = bytes / cpu + round_trip;
        if is_on_cpu { across_bus >= CLEAR_GAIN * on_cpu } else { on_cpu < CLEAR_GAIN * across_bus }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bus_takes_over_as_the_cache_warms_and_gives_way_when_it_cools() {
        // An expert of 2.9 MB takes 48 microseconds on the CPU, and 120 across the bus.
        let mut chooser = Chooser::new(HostSpeeds { bus: 24e9, cpu: 60e9, round_trip: 100e-6 });
        let mut is_on_cpu = true;
        let mut settle = |missed_experts: f64| {
            for _ in 0..100 {
                let misses = Misses { bytes: (48.0 * missed_experts * 2.9e6) as usize, layers: 48 };
                is_on_cpu = chooser.prefers_cpu(&misses, is_on_cpu);
            }
            is_on_cpu
        };
        assert_eq!([8.0, 1.4, 0.5, 1.4, 4.0].map(&mut settle), [true, true, false, false, true]);
    }
}
