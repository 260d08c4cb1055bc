//! What a device must do to run a model, and the two implementations.
//!
//! One [`Backend`] is one device. Spreading a model over several is written above the trait.

mod bindings;
mod buffer;
mod ceilings;
mod check;
pub mod cpu;
#[doc(hidden)]
pub mod latency;
mod shared;
pub mod vulkan;

pub use bindings::{Bindings, Cache, CacheType, Shard, Step};
pub(crate) use bindings::{StepLimits, check_tokens};
pub use buffer::{Buffer, Transfer};
#[doc(hidden)]
pub use ceilings::Ceilings;
pub(crate) use shared::{SharedHost, import_confirmed, region_alignment};

use crate::{HostRegion, Result, graph::Graph};

/// Where scratch, caches and vectors start in a buffer. No device needs more.
pub const BUFFER_ALIGNMENT: usize = 256;

/// One device. Everything that it returns keeps alive what it needs, and may be dropped in any order.
pub trait Backend: Send + Sync {
    /// What never changes about the device.
    fn capabilities(&self) -> &Capabilities;

    /// Whether its attention can keep keys and values in this type. A model that asks for another is
    /// refused before anything is loaded. By default, F16 and Q8_0.
    fn supports_cache(&self, cache_type: CacheType) -> bool {
        matches!(cache_type, CacheType::F16 | CacheType::Q8_0)
    }

    /// Bytes that [`allocate`](Self::allocate) can safely hand out now.
    fn free_memory(&self) -> usize;

    /// Bytes of host memory that it can safely import or allocate now.
    fn free_host_memory(&self) -> usize {
        usize::MAX
    }

    /// Measures the bytes a second that it reads of its own memory, by which work is shared among devices.
    fn measure_speed(&self) -> Option<f64> {
        None
    }

    /// Keeps a measurement for later runs, if it has somewhere to.
    #[doc(hidden)]
    fn remember(&self, _key: &str, _value: f64) -> Result<()> {
        Ok(())
    }

    /// What [`remember`](Self::remember) kept.
    #[doc(hidden)]
    fn recall(&self, _key: &str) -> Option<f64> {
        None
    }

    /// Allocates the device's own memory. The contents are undefined.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// Allocates host memory for this device alone. [`Buffer::host`] reaches it.
    fn allocate_host(&self, bytes: usize) -> Result<Buffer>;

    /// Lets the device use host memory in place. It may refuse for any reason.
    fn import(&self, region: &HostRegion) -> Result<Buffer>;

    /// Starts copies between this device's buffers. They are ordered only after work that has been
    /// waited for.
    fn copy(&self, transfers: &[Transfer]) -> Result<Box<dyn Pending>>;

    /// The scratch that `graph` needs for steps of up to `tokens` tokens.
    fn scratch_bytes(&self, graph: &Graph, tokens: usize) -> usize;

    /// Prepares `graph` to run on the given buffers, any number of times.
    fn compile(&self, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>>;
}

/// Work that may still be running. Dropping it waits too.
pub trait Pending: Send {
    /// Returns once the work is done and the host can see its results. If the work failed, so does
    /// every later wait for it.
    fn wait(&mut self) -> Result<()>;
}

/// A compiled graph. The programs of one device run in the order of their submission.
pub trait Program: Pending {
    /// Starts one step, once this program's last step is done.
    fn submit(&mut self, step: Step<'_>) -> Result<()>;
}

/// The limits of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// What messages call it.
    pub name: String,
    /// Whether host memory is as fast as its own, so that weights there are never streamed to it.
    pub unified_memory: bool,
    /// Whether, with unified memory, it still has a heap of its own, as an integrated GPU does. Weights
    /// then go there first.
    pub own_heap: bool,
    /// The largest buffer.
    pub max_buffer: usize,
    /// The largest shard, cache or value.
    pub max_binding: usize,
    /// What the address and length of an import must be multiples of. `None` if it imports nothing.
    pub import_alignment: Option<usize>,
    /// The most memory that its allocator takes beyond what is asked for.
    pub allocator_slack: usize,
    /// The fewest tokens in a step at which it reaches about its full speed.
    pub efficient_batch: usize,
}

impl Capabilities {
    /// A device with memory of its own, no limits and no imports.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            unified_memory: false,
            own_heap: false,
            max_buffer: usize::MAX,
            max_binding: usize::MAX,
            import_alignment: None,
            allocator_slack: 0,
            efficient_batch: 16,
        }
    }
}
