//! Host memory and the operating system: aligned regions, mappings, direct reads.
#![allow(unsafe_code)]

mod claims;
pub(crate) mod os;
mod region;

pub(crate) use claims::Fence;
pub(crate) use region::Claim;
pub use region::{HostRegion, ReadGuard, WriteGuard};
