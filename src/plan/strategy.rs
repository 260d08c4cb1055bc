//! Chooses between one card, a split by layers and a split by tensors, and the devices' shares.

use std::sync::Arc;

use super::{
    DeviceBudget, DevicePlacement, Drafter, Machine, Placement, companion::Companion, estimate::MemoryEstimate,
    fit::Planner, split,
};
use crate::{LoadOptions, Result, SplitMode, error::require, network::Network};

/// Each has a slot in every ring and recurrent state, and a place in every step's list of pages.
const MOST_SEQUENCES: usize = 1024;
/// A device with this much of the best speed counts as its equal, so that noise moves no layers.
const EQUAL_SPEED: f64 = 0.85;
/// A tensor split must have measured this much faster to become the default.
const CLEAR_GAIN: f64 = 1.05;
/// A drafter that is optional may take this much of the speed that the model has without drafts.
const TOLERATED_LOSS: f64 = 0.1;

pub(crate) fn place(
    network: &Arc<Network>,
    drafter: Option<&Drafter>,
    machine: &Machine,
    options: &LoadOptions,
) -> Result<Placement> {
    let together = place_with(network, drafter, machine, options);
    if !drafter.is_some_and(|drafter| drafter.is_optional) {
        return together;
    }
    let alone = place_with(network, None, machine, options)?;
    // Each drafted row brings other experts across the bus, so few would be checked.
    let hosts_experts =
        |placed: &DevicePlacement| !placed.is_unified() && placed.graph().mixtures().any(|it| placed.hosts(it.gate));
    let is_worth_it = |it: &Placement| {
        !it.devices.iter().any(hosts_experts)
            && it.estimate.decode_tps >= (1.0 - TOLERATED_LOSS) * alone.estimate.decode_tps
    };
    let together = together.ok().filter(is_worth_it);
    if together.is_none() {
        tracing::info!(
            "the prediction block is left out: these devices cannot run it, or have better use for its memory"
        );
    }
    Ok(together.unwrap_or(alone))
}

fn accompanied<'a>(
    mut estimate: MemoryEstimate<'a>,
    drafter: Option<&Drafter>,
    options: &'a LoadOptions,
) -> Result<MemoryEstimate<'a>> {
    estimate.companion =
        drafter.map(|drafter| Companion::new(drafter, &estimate, options).map(Box::new)).transpose()?;
    Ok(estimate)
}

fn place_with(
    network: &Arc<Network>,
    drafter: Option<&Drafter>,
    machine: &Machine,
    options: &LoadOptions,
) -> Result<Placement> {
    let devices = &machine.devices;
    check_options(devices, options)?;
    options.cache_type.check(&network.graph)?;
    drafter.map_or(Ok(()), |drafter| options.cache_type.check(&drafter.network.graph))?;
    let sharing = options.tensor_split.as_ref().map_or(devices.len(), |it| it.iter().filter(|&&it| it > 0.0).count());
    let (by_tensors, why) = match (options.split_mode, machine.tensor_split_gain) {
        _ if sharing == 1 => (false, "there is one device".to_owned()),
        (SplitMode::Auto, None) => (false, "tuning has not compared the splits on these devices".to_owned()),
        (SplitMode::Auto, Some(gain)) => {
            (gain >= CLEAR_GAIN, format!("a tensor split measured {gain:.2} times the speed of a layer split"))
        }
        (mode, _) => (mode == SplitMode::Tensor, "it was asked for".to_owned()),
    };
    let estimates = devices.iter().enumerate().map(|(device, budget)| {
        accompanied(MemoryEstimate::new(device, budget, network.clone(), false, options)?, drafter, options)
    });
    let planner = Planner::new(network, estimates.collect::<Result<_>>()?, false, options)?;
    let placement = match by_tensors {
        true => split_tensors(&planner, network, drafter, machine, options, &why)?,
        false => split_layers(planner, machine, options, why)?,
    };
    match &network.long {
        Some((short, long)) if placement.sizes.context > *short => place_with(long, drafter, machine, options),
        _ => Ok(placement),
    }
}

fn split_layers(mut planner: Planner<'_>, machine: &Machine, options: &LoadOptions, why: String) -> Result<Placement> {
    let &Machine { ref devices, host, .. } = machine;
    let all = Vec::from_iter(0..devices.len());
    if devices.len() == 1 || options.tensor_split.is_some() {
        return planner.fit(&all, host, why);
    }
    // An integrated GPU can hold anything, so it must not be the one card if there are others.
    let mut cards =
        Vec::from_iter(all.iter().copied().filter(|&it| !devices[it].backend.capabilities().unified_memory));
    cards.sort_by_cached_key(|&card| (!planner.has_plenty(card)).then_some(std::cmp::Reverse(devices[card].bytes)));
    if let Some(known) = speeds(devices) {
        cards.sort_by(|&a, &b| known[b].total_cmp(&known[a]));
    }
    if let Some(card) = cards.into_iter().find(|&card| planner.suffices(&[card])) {
        return planner.fit(&[card], host, "the model fits on one card".to_owned());
    }
    planner.speeds = speeds(devices);
    let why = format!("{why}; {}", basis(&planner.speeds));
    let wants_speeds = planner.speeds.is_none();
    Ok(Placement { wants_speeds, ..planner.fit(&all, host, why)? })
}

fn split_tensors(
    whole: &Planner<'_>,
    network: &Network,
    drafter: Option<&Drafter>,
    machine: &Machine,
    options: &LoadOptions,
    why: &str,
) -> Result<Placement> {
    let &Machine { ref devices, host, .. } = machine;
    let sliced = |shares: &[f64]| {
        let sharing = Vec::from_iter((0..devices.len()).filter(|&device| shares[device] > 0.0));
        let slices = network.slice(&Vec::from_iter(sharing.iter().map(|&device| shares[device])))?;
        let last = sharing.last().copied();
        let estimate = |(device, slice): (usize, Network)| {
            let estimate = MemoryEstimate::new(device, &devices[device], Arc::new(slice), true, options)?;
            accompanied(estimate, drafter.filter(|_| Some(device) == last), options)
        };
        Planner::new(network, sharing.into_iter().zip(slices).map(estimate).collect::<Result<_>>()?, true, options)
    };
    if let Some(shares) = &options.tensor_split {
        return sliced(&Vec::from_iter(shares.iter().map(|&share| f64::from(share))))?.fit(&[], host, why.to_owned());
    }
    let speeds = speeds(devices);
    let bins = devices.iter().zip(whole.demands()).enumerate().map(|(device, (budget, demand))| {
        let capacity = budget.bytes.max(1) as f64 / demand as f64;
        split::Bin { capacity, speed: speeds.as_ref().map_or(capacity, |it| it[device]), elastic: false }
    });
    let mut bins = Vec::from_iter(bins);
    let mut planner = sliced(&split::fractions(&bins))?;
    // Scratch does not shrink with a share, and cuts are coarse, so a device may have got too much.
    for _ in 0..8 {
        let shares = split::fractions(&bins);
        for ((bin, share), (demand, budget)) in
            bins.iter_mut().zip(shares).zip(planner.demands().into_iter().zip(devices))
        {
            if demand > budget.bytes {
                bin.capacity = 0.98 * share * budget.bytes.max(1) as f64 / demand as f64;
            }
        }
        if planner.suffices(&[]) || bins.iter().map(|bin| bin.capacity).sum::<f64>() < 1.0 {
            break;
        }
        planner = sliced(&split::fractions(&bins))?;
    }
    let placement = planner.fit(&[], host, format!("{why}; {}", basis(&speeds)))?;
    Ok(Placement { wants_speeds: speeds.is_none(), ..placement })
}

/// Each device's speed as a share of the best, if all are known.
fn speeds(devices: &[DeviceBudget]) -> Option<Vec<f64>> {
    let speeds = devices.iter().map(|budget| Some(budget.speeds?.vram));
    let speeds: Vec<f64> = speeds.collect::<Option<_>>()?;
    let best = speeds.iter().copied().fold(0.0, f64::max);
    Some(speeds.into_iter().map(|speed| if speed >= EQUAL_SPEED * best { 1.0 } else { speed / best }).collect())
}

fn basis(speeds: &Option<Vec<f64>>) -> String {
    let Some(speeds) = speeds else { return "shares follow free memory".to_owned() };
    let ratio = Vec::from_iter(speeds.iter().map(|speed| format!("{speed:.2}"))).join(" : ");
    format!("shares follow the measured speeds, {ratio}, as far as memory allows")
}

fn check_options(devices: &[DeviceBudget], options: &LoadOptions) -> Result<()> {
    require!(!devices.is_empty(), "a model needs at least one device");
    require!(options.context != Some(0), "the context size must be at least 1");
    require!(options.sessions > 0, "a model needs room for at least one session");
    require!(
        (1..=MOST_SEQUENCES).contains(&options.parallel),
        "from 1 to {MOST_SEQUENCES} sequences can run in parallel, not {}",
        options.parallel
    );
    require!(options.batch != Some(0), "the batch size must be at least 1");
    if let Some(shares) = &options.tensor_split {
        let given = shares.len();
        let selected = devices.len();
        require!(
            given == selected,
            "the tensor split has {given} shares for {selected} selected devices; give one for each"
        );
        let valid =
            shares.iter().all(|share| share.is_finite() && *share >= 0.0) && shares.iter().any(|share| *share > 0.0);
        require!(valid, "the tensor split needs shares of zero or more, and at least one above zero");
    }
    Ok(())
}
