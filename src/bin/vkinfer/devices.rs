//! `vkinfer devices`

use anyhow::Result;
use vkinfer::{Error, backend::vulkan, internal::Size};

use crate::{
    args::DeviceArgs,
    terminal::{self, row},
};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceArgs,
}

pub fn main(args: Args) -> Result<()> {
    let devices = match vulkan::devices(&args.devices.options()) {
        Err(error @ Error::NoGpu { .. }) => {
            tracing::warn!("{error}");
            Vec::new()
        }
        devices => devices?,
    };
    if args.json {
        return terminal::json(&devices);
    }
    let yes_or_no = |yes| if yes { "yes" } else { "no" };
    let rows = devices.iter().map(|it| {
        let (memory, free, imports) =
            (Size(it.memory_bytes), Size(it.free_bytes), yes_or_no(it.import_alignment.is_some()));
        row![
            it.index,
            it.name,
            it.device_type,
            memory,
            free,
            imports,
            yes_or_no(it.selected),
            it.reason,
            it.driver,
            it.uuid
        ]
    });
    terminal::table(
        &["index", "name", "type", "memory", "free", "import", "selected", "reason", "driver", "uuid"],
        rows,
    )
}
