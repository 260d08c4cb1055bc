//! The integration tests, as one program. `./dev test` gives them three software devices and the
//! validation layer; without those they fail.

mod architectures;
mod bad_files;
mod command_line;
mod default_model;
mod discrete;
mod endurance;
mod faults;
mod formats;
mod generated;
mod hub;
mod kernels;
mod models;
mod odd_files;
mod offload;
mod parallel;
mod planner;
mod report;
mod sessions;
mod sharing;
mod sources;
mod support;
mod templates;
mod text_commands;
mod tokenizers;
mod wrong_drivers;
