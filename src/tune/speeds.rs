//! Measures how fast the devices read their own memory and the host's, and how fast the CPU reads that.
//!
//! Whatever else runs can only slow a sample down, so the best counts. The devices take turns, so that one busy
//! moment does not spoil all the samples of one.

use std::{hint::black_box, sync::Arc, time::Instant};

use crate::{
    HostRegion, OnProgress, Result,
    backend::{Backend, Transfer},
    plan::Speeds,
    threads,
    units::MIB,
};

const KEYS: [&str; 3] = ["best speed of its memory", "best speed of its bus", "best speed of RAM"];
/// A device is sampled until its best two agree this well, within these numbers of rounds.
const AGREEMENT: f64 = 0.93;
const FEWEST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 6;
const BUS_SAMPLE: usize = 32 * MIB;
/// More than most processors cache.
const RAM_SAMPLE: usize = 128 * MIB;

/// What an earlier run measured.
pub(crate) fn known(device: &dyn Backend) -> Option<Speeds> {
    let [vram, bus, ram] = KEYS.map(|key| device.recall(key).filter(|&speed| is_a_speed(speed)));
    Some(Speeds { vram: vram?, bus: bus?, ram: ram? })
}

/// For each device that can be measured. Speeds are kept for later runs only if their samples agreed.
pub(crate) fn measure(devices: &[Arc<dyn Backend>], progress: Option<&OnProgress>) -> Result<Vec<Option<Speeds>>> {
    let _span = tracing::info_span!("measure speeds").entered();
    let report = |round: usize| progress.map_or(Ok(()), |progress| progress.report(round, MOST_ROUNDS));
    let mut samples: Vec<Vec<f64>> = vec![Vec::new(); devices.len()];
    for round in 0..MOST_ROUNDS {
        report(round)?;
        for (device, samples) in devices.iter().zip(&mut samples) {
            if round < FEWEST_ROUNDS || !agree(samples) {
                samples.extend(device.measure_speed().filter(|&speed| is_a_speed(speed)));
                samples.sort_by(|a, b| b.total_cmp(a));
            }
        }
    }
    let ram = if samples.iter().all(Vec::is_empty) { None } else { ram_speed().ok() };
    let mut all = Vec::new();
    for (device, samples) in devices.iter().zip(&samples) {
        let speeds =
            samples.first().and_then(|&vram| Some(Speeds { vram, bus: bus_speed(&**device).ok()?, ram: ram? }));
        if let Some(Speeds { vram, bus, ram }) = speeds.filter(|_| agree(samples)) {
            // Without a cache they are only measured again.
            let _ = KEYS.into_iter().zip([vram, bus, ram]).try_for_each(|(key, speed)| device.remember(key, speed));
        }
        all.push(speeds);
    }
    report(MOST_ROUNDS)?;
    Ok(all)
}

fn is_a_speed(speed: f64) -> bool {
    speed > 0.0 && speed.is_finite()
}

/// The samples are in falling order.
fn agree(samples: &[f64]) -> bool {
    matches!(samples, [best, second, ..] if *second >= AGREEMENT * best)
}

fn bus_speed(device: &dyn Backend) -> Result<f64> {
    let bytes = BUS_SAMPLE.min(device.capabilities().max_buffer).min(device.free_memory() / 2);
    let from = device.allocate_host(bytes)?;
    from.host()?.write()?.fill(1);
    let copy = [Transfer::new(from, &device.allocate(bytes)?)?];
    best_rate(bytes, || device.copy(&copy)?.wait())
}

fn ram_speed() -> Result<f64> {
    let region = HostRegion::allocate(RAM_SAMPLE, 1)?;
    let mut bytes = region.write()?;
    // Pages that nothing has written are all one page of zeros.
    bytes.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&bytes);
    best_rate(RAM_SAMPLE, || {
        threads::share_out(words.chunks(MIB / 8), |words| black_box(words.iter().fold(0, |bits, word| bits | word)));
        Ok(())
    })
}

fn best_rate(bytes: usize, work: impl Fn() -> Result<()>) -> Result<f64> {
    (0..MOST_ROUNDS).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        work()?;
        Ok(best.max(bytes as f64 / start.elapsed().as_secs_f64().max(1e-9)))
    })
}
