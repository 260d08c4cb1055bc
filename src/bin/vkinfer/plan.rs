//! `vkinfer plan`

use anyhow::Result;
use vkinfer::internal::Size;

use crate::{
    args::{ModelArgs, cpu_notice},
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
}

pub fn main(args: Args) -> Result<()> {
    let (file, gpus, ()) = args.model.open_source(args.model.name.header_source()?, |_| Ok(()))?;
    let plan = file.plan(&args.model.options(&gpus))?;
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
    for device in &plan.devices {
        out!("{}", terminal::escape(&format!("{} is {}: {}", device.name, device.rung, device.reason)))?;
    }
    if let Some(notice) = cpu_notice(&plan) {
        out!("{notice}")?;
    }
    Ok(())
}
