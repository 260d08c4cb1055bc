//! The integration tests, as one program. `./dev test` gives them three software devices and the
//! validation layer; without those they fail.

mod architectures;
mod bad_files;
mod chats;
mod clients;
mod command_line;
mod compat;
mod constraints;
mod default_model;
mod dialects;
mod discrete;
mod embeddings;
mod endurance;
mod engine;
mod faults;
mod formats;
mod generated;
mod hub;
mod hub_commands;
mod kernels;
mod layers;
mod llama_cpp;
mod models;
mod nothing_lost;
mod odd_files;
mod offload;
mod own_backends;
mod parallel;
mod planner;
mod replies;
mod report;
mod rope;
mod server;
mod sessions;
mod settings;
mod sharing;
mod sources;
mod support;
mod templates;
#[cfg(unix)]
mod terminal;
mod text_commands;
mod tokenizers;
mod wrong_drivers;
