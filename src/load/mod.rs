//! Carries out a placement: gives every weight a home, and moves the bytes there.

#[cfg(feature = "cli")]
pub mod conditions;
mod delivery;
mod derive;
mod homes;
mod pinning;
mod pipeline;
mod reader;
mod route;
mod verify;
mod windows;

pub(crate) use homes::{Cargo, Homes, Weights};
pub(crate) use pinning::Pinning;
pub(crate) use pipeline::deliver;
pub(crate) use route::Routes;
pub(crate) use verify::verify;
