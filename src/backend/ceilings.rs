//! What a device can reach at all.

use serde::Serialize;

/// The rates of kernels that do one thing only.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Ceilings {
    /// Bytes a second that a kernel reads from the device's memory.
    pub read_bytes_per_second: f64,
    /// Operations a second in `f32`. Matrix units and 8-bit products can go beyond it.
    pub flops: f64,
}
