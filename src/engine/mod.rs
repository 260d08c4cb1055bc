//! Requests, and which of them go into each pass. Nothing here touches a device.

mod pass;
mod request;
mod scheduler;
#[cfg(test)]
mod tests;

pub(crate) use pass::{Entry, Opening, Scheduled};
pub use request::{DraftStats, EngineStats, Event, Request, RequestId};
pub(crate) use scheduler::{Drafting, Scheduler};
