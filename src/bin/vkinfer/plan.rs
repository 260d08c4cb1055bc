//! `vkinfer plan`

use anyhow::Result;
use vkinfer::{
    DevicePlan, SpeedEstimate,
    internal::{self, Size},
};

use crate::{
    args::{ModelArgs, cpu_notice},
    drafts::DraftArgs,
    hints,
    terminal::{self, out, row},
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    drafts: DraftArgs,
}

pub fn main(args: Args) -> Result<()> {
    let (mut file, gpus, ()) = args.model.open_source(args.model.name.header_source()?, |_| Ok(()))?;
    let mut options = args.model.options(&gpus);
    args.drafts.apply(&args.model.name, &mut file, &mut options)?;
    internal::know_speeds(&options)?;
    let plan = file.plan(&options)?;
    plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if args.json {
        return terminal::json(&plan);
    }
    let info = file.info();
    out!("{}, {} layers, {} of weights", info.architecture, info.layers, Size(info.weight_bytes))?;
    out!("context {} of {}, batch {}, load mode {}", plan.context, plan.trained_context, plan.batch, plan.mode)?;
    let exchanges = format!("{} exchange{}", plan.exchanges, if plan.exchanges == 1 { "" } else { "s" });
    out!("split by {}, with {exchanges} a token: {}\n", plan.split_mode, hints::with_flags(&plan.split_reason))?;
    let rows = plan.devices.iter().map(|it| {
        let sizes = [
            it.weight_bytes,
            it.cache_bytes,
            it.scratch_bytes,
            it.expert_cache_bytes,
            it.total_bytes,
            it.budget_bytes,
            it.host_weight_bytes,
        ];
        let layers = format!("{}-{}", it.layers.start, it.layers.end - 1);
        [row![it.name, layers], sizes.map(|bytes| Size(bytes).to_string()).into(), row![it.rung]].concat()
    });
    terminal::table(
        &["device", "layers", "weights", "KV cache", "scratch", "expert cache", "total", "budget", "in RAM", "import"],
        rows,
    )?;
    out!("\n{} of weights stay in RAM", Size(plan.host_bytes))?;
    if plan.mapped_bytes > 0 {
        out!("{} are used from the file's mapping", Size(plan.mapped_bytes))?;
    }
    for device in &plan.devices {
        out!("{}", terminal::escape(&format!("{} is {}: {}", device.name, device.rung, device.reason)))?;
        in_ram(device).iter().try_for_each(|line| out!("  {line}"))?;
        if device.draft_bytes > 0 {
            out!("  {} of its total are for the model that drafts", Size(device.draft_bytes))?;
        }
    }
    if let Some(notice) = cpu_notice(&plan) {
        out!("{notice}")?;
    }
    let SpeedEstimate { decode_tps, prefill_tps, is_measured, .. } = plan.estimate;
    let basis = if is_measured { "measured" } else { "assumed" };
    out!(
        "\nan estimate, from {basis} speeds of memory: {decode_tps:.1} tokens/s in decoding, and {prefill_tps:.0} in a prompt"
    )?;
    Ok(())
}

/// A line for each thing that some of its layers have in RAM.
fn in_ram(device: &DevicePlan) -> Vec<String> {
    let kinds = [
        (format!("experts in RAM, {} of each layer cached", device.cached_experts), &device.host_expert_layers),
        ("other matrices in RAM".to_owned(), &device.host_matrix_layers),
        (format!("{} of KV cache in RAM", Size(device.host_cache_bytes)), &device.host_cache_layers),
    ];
    let present = kinds.into_iter().filter(|(_, layers)| !layers.is_empty() && !device.unified_memory);
    present.map(|(what, layers)| format!("{what}: layers {}", runs(layers))).collect()
}

/// As in `0-3, 7`.
fn runs(layers: &[usize]) -> String {
    let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(", ")
}
