//! Loads, generates and drops a hundred times, and checks that the process does not grow.
#![cfg(target_os = "linux")]

use std::{env, fs, process::Command, thread, time::Duration};

use vkinfer::{Devices, GenerateOptions, Model, Sampling, SplitMode, backend::vulkan};

use crate::support::{devices::Validated, options, tiny::Tiny, tokens};

/// Resident KiB, threads and file descriptors.
fn usage() -> [usize; 3] {
    // Linux counts a thread for a moment after it was joined.
    thread::sleep(Duration::from_millis(500));
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| status.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    [field("VmRSS:"), field("Threads:"), fs::read_dir("/proc/self/fd").unwrap().count()]
}

#[test]
fn a_hundred_loads_leave_memory_threads_and_descriptors_flat() {
    // It needs a process of its own, and these settings, without which glibc's own growth hides the result.
    if env::var_os("VKINFER_TEST_ALONE").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["endurance::", "--nocapture"]).env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "131072");
        let output = again.env("VKINFER_TEST_ALONE", "1").output().unwrap();
        return assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"),
            "{output:?}"
        );
    }
    let (file, validated) = (tempfile::NamedTempFile::new().unwrap(), Validated::new());
    fs::write(&file, Tiny::usual().gguf().bytes()).unwrap();
    // The validation layer keeps a history that grows, so it watches only the first rounds.
    let mut unwatched = validated.options("0,1");
    unwatched.validation = None;
    let gpus = vulkan::open(&unwatched).unwrap();
    let round = |index: usize| {
        let (mut options, mut generate) = (options(&gpus), GenerateOptions::default());
        // New devices compile their kernels again, which takes a second.
        if index < 2 {
            options.devices = Devices::Vulkan(validated.options("0,1"));
        } else if index.is_multiple_of(9) {
            options.devices = Devices::Vulkan(unwatched.clone());
        }
        (options.batch, options.split_mode) = (Some(1), [SplitMode::Layer, SplitMode::Tensor][index % 2]);
        (generate.max_tokens, generate.sampling) = (Some(2), Sampling::greedy());
        let mut session = Model::load(file.path(), &options).unwrap().session().unwrap();
        session.generate(&tokens(2), &generate).unwrap().for_each(|piece| drop(piece.unwrap()));
        // This one is still running when the session goes.
        session.feed(&[1]).unwrap();
    };
    // The heap reaches its high-water mark in these.
    (0..28).for_each(round);
    let before = usage();
    (28..128).for_each(round);
    let after = usage();
    println!("resident KiB, threads and descriptors: {before:?} before 100 rounds, {after:?} after");
    assert!(after[0] < before[0] + 16 * 1024 && after[1] <= before[1] && after[2] <= before[2]);
}
