//! The order of a load: plan, allocate, and then move the bytes while the kernels compile.

use std::{collections::BTreeSet, sync::Arc};

use super::drafter::AllocatedDrafter;
use crate::{
    Error, HostCompute, LoadMode, LoadOptions, Plan, Result, Rung,
    backend::Backend,
    error::require,
    exec::{Executor, LoadedModel},
    graph::Weight,
    host::os,
    load::{self, Homes, Pinning, Routes},
    network::Network,
    plan::{self, DeviceBudget, Drafter, HostBudget, Machine, Placement},
    source::Part,
    threads,
    tune::{self, HostChoice, SplitGain},
    units::MIB,
};

/// How often a load plans again: first with what the devices now report, and then each time with a
/// fifth less on the one that refused memory.
const REPLANS: usize = 6;
/// With what a Vulkan device keeps back for its driver, these leave a desktop 8% of a card, and 1 GiB at most.
const HEADROOM_SHARE: usize = 20;
const MOST_HEADROOM: usize = 768 * MIB;

/// What is to be loaded.
pub(crate) struct Order<'a> {
    pub network: &'a Arc<Network>,
    pub parts: &'a [Part],
    /// With the parts that it is read from.
    pub drafter: Option<(Drafter, &'a [Part])>,
}

pub(crate) struct Delivered {
    pub model: LoadedModel,
    pub drafter: Option<LoadedModel>,
    pub plan: Plan,
    /// The first executor, if the options ask to warm it up.
    pub first: Option<Executor>,
}

/// `caps` are limits for the first devices, beyond those of the options.
fn place<'a>(
    order: &Order<'a>,
    backends: &[Arc<dyn Backend>],
    caps: &[usize],
    options: &LoadOptions,
) -> Result<(Placement, Routes<'a>)> {
    let Order { network, parts, .. } = *order;
    let drafter = order.drafter.as_ref().map(|(drafter, _)| drafter);
    let budgets = &options.vram_budget;
    let devices = backends.len();
    require!(
        budgets.len() <= 1 || budgets.len() == devices,
        "the VRAM budget has {} sizes for {devices} selected devices; give one for all, or one for each",
        budgets.len()
    );
    let mut routes = Routes::find(parts, &Vec::from_iter(backends.iter().map(Arc::as_ref)), options)?;
    let budgets = backends.iter().enumerate().map(|(device, backend)| {
        let limits = [budgets.get(device).or(budgets.first()), caps.get(device)];
        let bytes = limits.into_iter().flatten().copied().fold(backend.free_memory(), usize::min);
        let is_for_us_to_judge = options.vram_budget.is_empty() && !backend.capabilities().unified_memory;
        DeviceBudget {
            bytes,
            headroom: if is_for_us_to_judge { (bytes / HEADROOM_SHARE).min(MOST_HEADROOM) } else { 0 },
            backend: backend.clone(),
            speeds: tune::speeds::known(&**backend),
        }
    });
    let host = HostBudget {
        budget: options.host_budget.unwrap_or_else(os::available_memory),
        waived: options.host_budget.is_none() && (routes.all_in_view() || will_be_mapped(parts, options)),
    };
    let mut machine =
        Machine { devices: budgets.collect(), host, tensor_split_gain: SplitGain::new(network, backends).get() };
    let _span = tracing::info_span!("plan").entered();
    let mut placement = plan::place(network, drafter, &machine, options)?;
    // Measuring takes a second, so it waits until it is known to matter.
    if placement.wants_speeds {
        let speeds = tune::speeds::measure(backends, options.measuring.as_ref())?;
        if speeds.iter().any(Option::is_some) {
            machine.devices.iter_mut().zip(speeds).for_each(|(device, speeds)| device.speeds = speeds);
            placement = plan::place(network, drafter, &machine, options)?;
        }
    }
    routes.keep(placement.devices.iter().map(|placed| placed.device));
    Ok((placement, routes))
}

/// What a load would come to, as far as that can be told without allocating.
pub(crate) fn predict(order: &Order<'_>, backends: &[Arc<dyn Backend>], options: &LoadOptions) -> Result<Plan> {
    let Order { network, parts, .. } = *order;
    let (placement, routes) = place(order, backends, &[], options)?;
    let mut pinning = Pinning::new(options.pin, &placement);
    let mut computes = Vec::new();
    let mut in_view = Vec::new();
    for (device, placed) in placement.devices.iter().enumerate() {
        let (pinned, others) = pinning.divide(placed, routes.rung(device), &routes);
        computes.push(placed.host_compute(options.host_compute, |weight| pinned.contains(&weight)));
        let imported = pinned.into_iter().filter(|_| routes.rung(device) == Rung::InPlace);
        in_view.extend(imported.chain(others).filter(|&weight| placed.network.origin(weight).is_in_source(weight)));
    }
    let mapped =
        BTreeSet::from_iter(in_view.into_iter().filter(|_| routes.maps_files() || will_be_mapped(parts, options)));
    let reading = reading(&placement, &routes, mapped.iter().map(Weight::bytes).sum());
    Ok(Plan::new(network, &placement, reading, routes.rungs, &computes))
}

/// A preview will be a file, which can be mapped.
fn will_be_mapped(parts: &[Part], options: &LoadOptions) -> bool {
    parts.iter().any(|part| part.is_preview) && matches!(options.mode, LoadMode::Auto | LoadMode::Mmap)
}

/// The mode to report, and all the bytes that stay mapped, where so many of the weights in RAM do.
fn reading(placement: &Placement, routes: &Routes<'_>, mapped: usize) -> (LoadMode, usize) {
    let tables = BTreeSet::from_iter(placement.devices.iter().flat_map(|placed| &placed.in_file));
    let tables: usize = tables.into_iter().filter(|_| routes.has_files()).map(Weight::bytes).sum();
    (if mapped > 0 { LoadMode::Mmap } else { routes.mode }, mapped + tables)
}

pub(crate) fn load(order: &Order<'_>, backends: &[Arc<dyn Backend>], options: &LoadOptions) -> Result<Delivered> {
    let _span = tracing::info_span!("load").entered();
    let mut parts = order.parts.iter().chain(order.drafter.iter().flat_map(|(_, parts)| *parts));
    require!(parts.all(|part| !part.is_preview), "a preview cannot be loaded; download the model first");
    let (mut caps, mut refusals) = (vec![usize::MAX; backends.len()], Vec::new());
    // Another program may take memory between the plan and the allocations. Nothing has been read by then.
    let (mut routes, Allocated { model, cargo, mut first, drafter }) = loop {
        let placed = place(order, backends, &caps, options);
        let (placement, mut routes) = placed.map_err(|error| match error {
            // The device's refusal is the cause, and not the smaller budget that followed from it.
            Error::DoesNotFit { .. } => refusals.pop().unwrap_or(error),
            other => other,
        })?;
        let planned = Vec::from_iter(placement.devices.iter().map(|placed| (placed.device, placed.device_bytes())));
        let error = match allocate(order, placement, &mut routes, options) {
            Ok(allocated) => break (routes, allocated),
            Err(error) => error,
        };
        let Error::OutOfDeviceMemory { device: name, .. } = &error else { return Err(error) };
        match planned.into_iter().find(|&(device, _)| backends[device].capabilities().name == *name) {
            Some(_) if refusals.is_empty() => {}
            Some((device, bytes)) if refusals.len() < REPLANS => caps[device] = bytes / 5 * 4,
            _ => return Err(error),
        }
        tracing::warn!("{name} has less memory than it reported; planning again");
        refusals.push(error);
    };

    let backends = Vec::from_iter(model.placement.devices.iter().map(|placed| placed.backend()));
    threads::both(
        || load::deliver(&cargo, &backends, &mut routes, options.progress.as_ref()),
        || first.as_mut().zip(options.warm_up).map_or(Ok(()), |(executor, prompt)| executor.warm_up(prompt)),
    )?;
    let plan = report(&model, routes);
    Ok(Delivered { drafter: drafter.map(AllocatedDrafter::deliver).transpose()?, model, plan, first })
}

struct Allocated<'a> {
    model: LoadedModel,
    cargo: load::Cargo,
    first: Option<Executor>,
    drafter: Option<AllocatedDrafter<'a>>,
}

fn allocate<'a>(
    order: &Order<'a>,
    placement: Placement,
    routes: &mut Routes<'_>,
    options: &LoadOptions,
) -> Result<Allocated<'a>> {
    // Activations are too few for their imports to cost anything, whatever becomes of the weights'.
    let imports = routes.rungs.iter().map(|(rung, _)| *rung != Rung::Staged).collect();
    let Homes { weights, cargo, warning } = Homes::find(&placement, routes, options.pin)?;
    let cpu = Arc::new(options.cpu());
    let host_choices = placement.devices.iter().zip(&weights).map(|(placed, weights)| {
        let is_pinned = |weight: Weight| weights[&weight.id].iter().all(|shard| shard.buffer.is_pinned());
        match placed.host_compute(options.host_compute, is_pinned) {
            HostCompute::Auto => tune::faster_for_host_weights(placed, weights, &*cpu),
            settled => Ok(HostChoice::fixed(settled)),
        }
    });
    let host_choices = host_choices.collect::<Result<_>>()?;
    let model = LoadedModel { network: order.network.clone(), placement, weights, imports, host_choices, cpu };
    let drafter =
        order.drafter.as_ref().map_or(Ok(None), |(_, parts)| AllocatedDrafter::new(&model, parts, options))?;
    let first = options.warm_up.map(|_| Executor::new(&model, model.placement.sizes.planned())).transpose()?;
    model.placement.warnings.iter().chain(&warning).for_each(|warning| tracing::warn!("{warning}"));
    Ok(Allocated { model, cargo, first, drafter })
}

fn report(model: &LoadedModel, routes: Routes<'_>) -> Plan {
    let computes = Vec::from_iter(model.host_choices.iter().map(|choice| choice.compute));
    let in_ram = model.placement.devices.iter().zip(&model.weights).flat_map(|(placed, weights)| {
        placed.in_ram().flat_map(|weight| &weights[&weight.id]).filter_map(|shard| shard.buffer.host().ok())
    });
    let mapped = BTreeSet::from_iter(in_ram.filter(|it| routes.is_mapped(it)).map(|it| (it.as_ptr(), it.len())));
    let reading = reading(&model.placement, &routes, mapped.into_iter().map(|(_, bytes)| bytes).sum());
    let mut plan = Plan::new(&model.network, &model.placement, reading, routes.rungs, &computes);
    tracing::info!("split by {}: {}", plan.split_mode, plan.split_reason);
    for (index, device) in plan.devices.iter_mut().enumerate() {
        let shards = model.placement.devices[index].on_host.iter().flat_map(|weight| &model.weights[index][&weight.id]);
        device.pinned_bytes = Some(shards.filter(|it| it.buffer.is_pinned()).map(|it| it.buffer.len()).sum());
        tracing::info!(
            "{}: layers {:?}; host memory is {}: {}",
            device.name,
            device.layers,
            device.rung,
            device.reason
        );
    }
    plan
}
