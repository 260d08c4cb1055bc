//! Host memory and the operating system: aligned regions, mappings, direct reads.
#![allow(unsafe_code)]

pub(crate) mod os;
mod region;

pub use region::{HostRegion, ReadGuard, WriteGuard};
