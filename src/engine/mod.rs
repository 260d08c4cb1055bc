//! Requests, and which of them go into each pass. Nothing here touches a device.

mod request;
mod scheduler;
#[cfg(test)]
mod tests;

pub use request::{EngineStats, Event, Request, RequestId};
pub(crate) use scheduler::{Entry, Scheduled, Scheduler};
