//! Loads, generates and drops a hundred times, and checks that the process does not grow. It is a program
//! of its own, since other tests' threads would disturb the count.
#![cfg(target_os = "linux")]

#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "suite/support/mod.rs"]
mod support;

use std::{env, fs, process::Command};

use support::{devices::Validated, on_cpu, tiny::Tiny, tokens};
use vkinfer::{Devices, GenerateOptions, Model, SplitMode};

/// Resident KiB, threads and file descriptors.
fn usage() -> [usize; 3] {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| status.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    [field("VmRSS:"), field("Threads:"), fs::read_dir("/proc/self/fd").unwrap().count()]
}

#[test]
fn a_hundred_loads_leave_memory_threads_and_descriptors_flat() {
    // Without these, glibc's own growth hides the result. It reads them when a process starts.
    if env::var_os("MALLOC_ARENA_MAX").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.arg("--nocapture").env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "131072");
        return assert!(again.status().unwrap().success());
    }
    let (file, validated) = (tempfile::NamedTempFile::new().unwrap(), Validated::new());
    fs::write(&file, Tiny::usual().gguf().bytes()).unwrap();
    // An instance stays open, since a driver that is unloaded and loaded again leaks by itself.
    let _resident = vkinfer::backend::vulkan::open(&validated.options("0")).unwrap();
    let round = |index: usize| {
        let (mut options, mut generate) = (on_cpu(), GenerateOptions::default());
        let mut devices = validated.options("0,1");
        // The layer takes a second to start, so it watches only the first rounds.
        devices.validation = devices.validation.filter(|_| index < 4);
        (options.devices, options.tensor_split) = (Devices::Vulkan(devices), Some(vec![1.0; 2]));
        (options.batch, options.split_mode) = (Some(1), [SplitMode::Layer, SplitMode::Tensor][index % 2]);
        (generate.max_tokens, generate.sampling) = (Some(2), vkinfer::Sampling::greedy());
        let mut session = Model::load(file.path(), &options).unwrap().session().unwrap();
        session.generate(&tokens(2), &generate).unwrap().for_each(|piece| drop(piece.unwrap()));
        // This one is still running when the session goes.
        session.feed(&[1]).unwrap();
    };
    (0..10).for_each(round);
    let before = usage();
    (10..100).for_each(round);
    let after = usage();
    println!("resident KiB, threads and descriptors: {before:?} after 10 rounds, {after:?} after 100");
    assert!(after[0] < before[0] + 16 * 1024 && after[1..] == before[1..]);
}
