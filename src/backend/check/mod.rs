//! Graphs with made-up weights, to hold one backend against another and to time its kernels.

mod cases;
mod fixture;
mod probes;

pub(super) use cases::{Case, Coverage, Extra, Layer, table};
pub(super) use fixture::{Data, Fixture, deviation};
pub(super) use probes::Subject;
