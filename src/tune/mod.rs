//! Times what a plan cannot know, and keeps the results with the devices.

mod host_compute;
pub(crate) mod speeds;

use std::sync::Arc;

pub(crate) use host_compute::{HostChoice, HostSpeeds, faster_for_host_weights};

use crate::{Result, backend::Backend, network::Network};

/// How many times faster a tensor split decoded a model on some devices. The first of them keeps it.
pub(crate) struct SplitGain<'a> {
    keeper: Option<&'a dyn Backend>,
    key: String,
}

impl<'a> SplitGain<'a> {
    pub fn new(network: &Network, devices: &'a [Arc<dyn Backend>]) -> Self {
        let names = Vec::from_iter(devices.iter().map(|device| device.capabilities().name.as_str())).join(" and ");
        let key = format!(
            "gain of a tensor split, for {} of {} bytes on {names}",
            network.architecture,
            network.weight_bytes()
        );
        Self { keeper: devices.first().map(Arc::as_ref), key }
    }

    pub fn get(&self) -> Option<f64> {
        self.keeper?.recall(&self.key)
    }

    pub fn set(&self, gain: f64) -> Result<()> {
        self.keeper.map_or(Ok(()), |keeper| keeper.remember(&self.key, gain))
    }
}
