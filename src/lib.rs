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
//! A model comes from any [`Source`], and is placed by [`LoadOptions`]. A [`Session`] is one sequence, and an
//! [`Engine`] runs many at once. The library prints nothing: it emits `tracing` spans and events. [`graph`] and
//! [`backend`] are for those who bring a device of their own, or want the kernels without a model.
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

mod api;
mod arch;
pub mod backend;
mod cache;
mod draft;
mod engine;
mod error;
mod exec;
mod format;
#[cfg(feature = "cli")]
mod generated;
pub mod graph;
mod host;
#[doc(hidden)]
pub mod internal;
mod load;
mod network;
mod options;
mod plan;
mod progress;
mod quant;
mod sample;
mod source;
mod text;
mod threads;
mod tune;
mod units;

pub use api::{
    Canceller, Engine, EngineOptions, Generation, Model, ModelFile, ModelInfo, Session, SplitTrial, tune_split,
};
pub use arch::{RopeOptions, RopeScaling};
pub use engine::{DraftStats, EngineStats, Event, Request, RequestId};
pub use error::{Error, Result};
pub use host::{HostRegion, ReadGuard, WriteGuard};
pub use options::{Devices, HostCompute, LoadMode, LoadOptions, PinMode, Speculation, SplitMode};
pub use plan::{DevicePlan, Plan, Rung, SpeedEstimate};
pub use progress::{OnProgress, Progress};
pub use quant::DType;
pub use sample::{GenerateOptions, LogitsRule, Logprobs, Sampler, Sampling, StopReason};
pub use source::Source;
#[cfg(feature = "hub")]
pub use source::hub;
pub use text::{
    ChatOptions, ChatPrompt, ChatTemplate, Constraint, ControlTokens, Decoder, Grammar, Message, ReplyParser,
    ReplyPart, Tokenizer, Tool, ToolCall, ToolChoice,
};
