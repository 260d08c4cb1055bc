//! What a device must do to run a model, and the two implementations.
//!
//! One [`Backend`] is one device. Spreading a model over several is written above the trait.
//!
//! # The contract
//!
//! - **It says what it understands,** with [`Backend::supports_op`], [`Backend::supports_cache`] and
//!   [`Backend::supports_batches`], and is given nothing else. An operation never changes its meaning: new
//!   arithmetic is a new variant.
//! - **Values** are `f32`, a row for each token. A product may round its inputs to half precision or, for
//!   quantised weights, to 8 bits. Inputs and sums may be far beyond the range of half precision.
//! - **Weights** are as the file has them. A matrix may come in several [`Shard`]s, each at any address.
//! - **A step** writes only its outputs, the scratch, its states, and the cache rows of its own positions. It reads
//!   no other cache rows than those that it attends to, and nothing that an earlier step left in the scratch. An
//!   output may be the same memory as an input.
//! - **Order.** The programs of one device run in the order of submission. Copies need not.
//! - **Work may go on after a call returns,** until it is waited for, and keeps its buffers alive meanwhile.
//! - **Faults** are errors, and never panics. After [`Error::out_of_device_memory`] a load plans again with less,
//!   and after [`Error::import_refused`] it copies.
//!
//! [`conformance`] tests a backend against this. The example `own_backend` is a whole one, which passes.

mod baseline;
mod batch;
mod bindings;
mod buffer;
pub(crate) mod ceilings;
mod check;
pub mod conformance;
pub mod cpu;
pub(crate) mod latency;
mod shared;
mod timeline;
pub mod vulkan;

pub use batch::{Batch, BatchProgram, CachePool, Pools, Span};
pub(crate) use batch::{BatchLimits, CacheRows, OneSequence};
pub use bindings::{Bindings, Cache, CacheType, Shard, Step};
pub(crate) use bindings::{StepLimits, check_tokens, cut_rows};
pub use buffer::{Buffer, Transfer};
pub(crate) use ceilings::Ceilings;
pub(crate) use shared::{SharedHost, import_confirmed, region_alignment};
pub(crate) use timeline::{Job, Timeline, Upload, Work};

use std::any::Any;

use crate::{
    Error, HostRegion, Result,
    graph::{Graph, Op},
};

/// Where scratch, caches and vectors start in a buffer. No device needs more.
pub const BUFFER_ALIGNMENT: usize = 256;

/// One device. Everything that it returns keeps alive what it needs, and may be dropped in any order.
pub trait Backend: Send + Sync {
    /// What never changes about the device.
    fn capabilities(&self) -> &Capabilities;

    /// Whether it computes `op`, with the settings and the weight formats that `op` has. A model that needs
    /// more is refused before anything is loaded.
    ///
    /// The default is all that version 0.1.0 had, and never grows. Every backend must have [`Op::Input`]
    /// and [`Op::Add`]. One that wraps another should pass this call on, and the next.
    fn supports_op(&self, op: &Op) -> bool {
        baseline::has_op(op)
    }

    /// Whether its attention can keep keys and values in this type. By default, F16 and Q8_0.
    fn supports_cache(&self, cache_type: CacheType) -> bool {
        baseline::has_cache(cache_type)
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

    /// Whether it has [`compile_batched`](Self::compile_batched). If not, an [`Engine`](crate::Engine) runs a
    /// batch's sequences on it in turn, and copies the cache of each into one piece for that.
    fn supports_batches(&self) -> bool {
        false
    }

    /// Like [`compile`](Self::compile), for steps that have tokens of several sequences.
    fn compile_batched(&self, _graph: &Graph, _bindings: &Bindings, _pools: &Pools) -> Result<Box<dyn BatchProgram>> {
        Err(Error::driver(&self.capabilities().name, "compiling a graph", "it does not support batches"))
    }

    /// Without one, each program is submitted when its turn has come.
    #[doc(hidden)]
    fn new_timeline(&self) -> Result<Option<Box<dyn Timeline>>> {
        Ok(None)
    }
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

    /// Readies a step for its backend's timeline to submit, and returns what that needs.
    #[doc(hidden)]
    fn for_timeline(&mut self, _step: Step<'_>) -> Result<Option<&mut dyn Any>> {
        Ok(None)
    }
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
