//! Graphs with made-up weights, to hold one backend against another and to time its kernels.

mod batches;
mod cases;
mod data;
mod fixture;
mod forms;
mod probes;

pub(super) use cases::{Case, Coverage, Extra, Layer, table};
pub(super) use data::Data;
pub(super) use fixture::{Fixture, deviation};
pub(super) use forms::published_forms;
pub(super) use probes::Subject;
