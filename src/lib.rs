//! Runs language models on any mix of Vulkan GPUs.
//!
//! ```no_run
//! use vkinfer::{GenerateOptions, LoadOptions, Message, Model};
//!
//! let model = Model::load("model.gguf", &LoadOptions::default())?;
//! let prompt = model.tokenizer()?.encode_chat(&[Message::user("Why is the sky blue?")])?;
//! let mut session = model.session()?;
//! for piece in session.generate(&prompt, &GenerateOptions::default())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), vkinfer::Error>(())
//! ```
//!
//! A model comes from any [`Source`], and is placed by [`LoadOptions`]. The library prints nothing:
//! it emits `tracing` spans and events. [`graph`] and [`backend`] are for those who bring a device of
//! their own, or want the kernels without a model.
//!
//! The hidden module `internal` serves the command line, and is no part of the interface.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("vkinfer needs a 64-bit, little-endian target");

/// A `Debug` that gives the name alone, for types whose contents are huge, secret or foreign.
macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

mod arch;
pub mod backend;
mod error;
mod format;
#[cfg(feature = "cli")]
mod generated;
pub mod graph;
mod host;
mod inspection;
#[doc(hidden)]
pub mod internal;
mod load;
mod loader;
mod model;
mod offload;
mod options;
mod plan;
mod quant;
mod session;
mod source;
mod text;
mod threads;
mod tune_split;
mod units;

pub use arch::{RopeOptions, RopeScaling};
pub use error::{Error, Result};
pub use host::{HostRegion, ReadGuard, WriteGuard};
pub use model::{Model, ModelFile, ModelInfo};
pub use options::{Devices, HostCompute, LoadMode, LoadOptions, OnProgress, PinMode, Progress, SplitMode};
pub use plan::{DevicePlan, Plan, Rung};
pub use quant::DType;
pub use session::{Canceller, ControlTokens, GenerateOptions, Generation, Sampler, Sampling, Session, StopReason};
pub use source::Source;
#[cfg(feature = "hub")]
pub use source::hub;
pub use text::{Message, Tokenizer};
pub use tune_split::{SplitTrial, tune_split};
