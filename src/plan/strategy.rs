//! Chooses between one card, a split by layers and a split by tensors, and the devices' shares.

use std::sync::Arc;

use super::{HostRoom, Placement, Room, fit::Planner, ledger::Ledger, slice::slice, split};
use crate::{LoadOptions, Result, SplitMode, arch::Network, backend::Backend, error::require};

/// Under this a device remembers its [`Backend::measure_speed`].
pub(crate) const SPEED_KEY: &str = "bytes read a second";
/// A device with this much of the best speed counts as its equal, so that noise moves no layers.
const EQUAL_SPEED: f64 = 0.85;
/// A tensor split must have measured this much faster to become the default.
const CLEAR_GAIN: f64 = 1.05;

/// Under this the first device remembers how many times faster a tensor split decoded.
pub(crate) fn split_key<'a>(network: &Network, devices: impl Iterator<Item = &'a dyn Backend>) -> String {
    let names = Vec::from_iter(devices.map(|device| device.capabilities().name.as_str())).join(" and ");
    format!("gain of a tensor split, for {} of {} bytes on {names}", network.architecture, network.weight_bytes())
}

pub(crate) fn place(
    network: &Arc<Network>,
    rooms: &[Room],
    host: HostRoom,
    options: &LoadOptions,
) -> Result<Placement> {
    check_options(rooms, options)?;
    options.cache_type.check(&network.graph)?;
    let sharing = options.tensor_split.as_ref().map_or(rooms.len(), |it| it.iter().filter(|&&it| it > 0.0).count());
    let gain = rooms[0].backend.recall(&split_key(network, rooms.iter().map(|room| &*room.backend)));
    let (by_tensors, why) = match (options.split_mode, gain) {
        _ if sharing == 1 => (false, "there is one device".to_owned()),
        (SplitMode::Auto, None) => (false, "tuning has not compared the splits on these devices".to_owned()),
        (SplitMode::Auto, Some(gain)) => {
            (gain >= CLEAR_GAIN, format!("a tensor split measured {gain:.2} times the speed of a layer split"))
        }
        (mode, _) => (mode == SplitMode::Tensor, "it was asked for".to_owned()),
    };
    let ledgers =
        rooms.iter().enumerate().map(|(device, room)| Ledger::new(device, room, network.clone(), false, options));
    let planner = Planner::new(network, ledgers.collect::<Result<_>>()?, Vec::new(), options)?;
    let placement = match by_tensors {
        true => split_tensors(&planner, network, rooms, host, options, &why)?,
        false => split_layers(planner, rooms, host, options, why)?,
    };
    match &network.long {
        Some((short, long)) if placement.sizes.context > *short => place(long, rooms, host, options),
        _ => Ok(placement),
    }
}

fn split_layers(
    mut planner: Planner<'_>,
    rooms: &[Room],
    host: HostRoom,
    options: &LoadOptions,
    why: String,
) -> Result<Placement> {
    let all = Vec::from_iter(0..rooms.len());
    if rooms.len() == 1 || options.tensor_split.is_some() {
        return planner.fit(&all, host, why);
    }
    // An integrated GPU can hold anything, so it must not be the one card if there are others.
    let mut cards = Vec::from_iter(all.iter().copied().filter(|&it| !rooms[it].backend.capabilities().unified_memory));
    cards.sort_by_cached_key(|&card| (!planner.has_plenty(card)).then_some(std::cmp::Reverse(rooms[card].budget)));
    if let Some(known) = speeds(rooms, |device| device.recall(SPEED_KEY)) {
        cards.sort_by(|&a, &b| known[b].total_cmp(&known[a]));
    }
    if let Some(card) = cards.into_iter().find(|&card| planner.suffices(&[card])) {
        return planner.fit(&[card], host, "the model fits on one card".to_owned());
    }
    planner.speeds = speeds(rooms, measured_speed);
    let why = format!("{why}; {}", basis(&planner.speeds));
    planner.fit(&all, host, why)
}

fn split_tensors(
    whole: &Planner<'_>,
    network: &Network,
    rooms: &[Room],
    host: HostRoom,
    options: &LoadOptions,
    why: &str,
) -> Result<Placement> {
    let sliced = |shares: &[f64]| {
        let sharing = Vec::from_iter((0..rooms.len()).filter(|&device| shares[device] > 0.0));
        let (slices, joints) = slice(network, &Vec::from_iter(sharing.iter().map(|&device| shares[device])))?;
        let ledger = |(device, slice)| Ledger::new(device, &rooms[device], Arc::new(slice), true, options);
        Planner::new(network, sharing.into_iter().zip(slices).map(ledger).collect::<Result<_>>()?, joints, options)
    };
    if let Some(shares) = &options.tensor_split {
        return sliced(&Vec::from_iter(shares.iter().map(|&share| f64::from(share))))?.fit(&[], host, why.to_owned());
    }
    let speeds = speeds(rooms, measured_speed);
    let bins = rooms.iter().zip(whole.demands()).enumerate().map(|(device, (room, demand))| {
        let capacity = room.budget.max(1) as f64 / demand as f64;
        split::Bin { capacity, speed: speeds.as_ref().map_or(capacity, |it| it[device]), elastic: false }
    });
    let mut bins = Vec::from_iter(bins);
    let mut planner = sliced(&split::fractions(&bins))?;
    // Scratch does not shrink with a share, and cuts are coarse, so a device may have got too much.
    for _ in 0..8 {
        let shares = split::fractions(&bins);
        for ((bin, share), (demand, room)) in bins.iter_mut().zip(shares).zip(planner.demands().into_iter().zip(rooms))
        {
            if demand > room.budget {
                bin.capacity = 0.98 * share * room.budget.max(1) as f64 / demand as f64;
            }
        }
        if planner.suffices(&[]) || bins.iter().map(|bin| bin.capacity).sum::<f64>() < 1.0 {
            break;
        }
        planner = sliced(&split::fractions(&bins))?;
    }
    planner.fit(&[], host, format!("{why}; {}", basis(&speeds)))
}

fn measured_speed(device: &dyn Backend) -> Option<f64> {
    // Without a cache it is only measured again.
    device
        .recall(SPEED_KEY)
        .or_else(|| device.measure_speed().inspect(|&speed| drop(device.remember(SPEED_KEY, speed))))
}

/// Each device's speed as a share of the best, if all are known.
fn speeds(rooms: &[Room], speed: impl Fn(&dyn Backend) -> Option<f64>) -> Option<Vec<f64>> {
    let speeds = rooms.iter().map(|room| speed(&*room.backend).filter(|&it| it > 0.0 && it.is_finite()));
    let speeds: Vec<f64> = speeds.collect::<Option<_>>()?;
    let best = speeds.iter().copied().fold(0.0, f64::max);
    Some(speeds.into_iter().map(|speed| if speed >= EQUAL_SPEED * best { 1.0 } else { speed / best }).collect())
}

fn basis(speeds: &Option<Vec<f64>>) -> String {
    let Some(speeds) = speeds else { return "shares follow free memory".to_owned() };
    let ratio = Vec::from_iter(speeds.iter().map(|speed| format!("{speed:.2}"))).join(" : ");
    format!("shares follow the measured speeds, {ratio}, as far as memory allows")
}

fn check_options(rooms: &[Room], options: &LoadOptions) -> Result<()> {
    require!(!rooms.is_empty(), "a model needs at least one device");
    require!(options.context != Some(0), "the context size must be at least 1");
    require!(options.sessions > 0, "a model needs room for at least one session");
    require!(options.batch != Some(0), "the batch size must be at least 1");
    if let Some(shares) = &options.tensor_split {
        let (given, devices) = (shares.len(), rooms.len());
        require!(
            given == devices,
            "the tensor split has {given} shares for {devices} selected devices; give one for each"
        );
        let valid =
            shares.iter().all(|share| share.is_finite() && *share >= 0.0) && shares.iter().any(|share| *share > 0.0);
        require!(valid, "the tensor split needs shares of zero or more, and at least one above zero");
    }
    Ok(())
}
