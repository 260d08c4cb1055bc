//! Passes that a device is given at once, with the host and the bus behind semaphores.

use std::{fs, sync::Arc, thread};

use vkinfer::{HostCompute, LoadOptions, SplitMode, internal};

use crate::support::{
    assert_close, assert_mentions,
    devices::Gpus,
    families::Family,
    logits, options,
    simulated::{AMD, Bench, NO_IMPORT, NVIDIA, Run},
    tiny::Tiny,
    tokens,
};

const TENSOR: &str = "--split-mode tensor -ts 1,1";
/// Of the tiny granitemoe, which uses 3 of 7 in each of 2 layers.
const EXPERT: usize = 3 * 96 * 64 * 4;

fn in_ram(mut options: LoadOptions, compute: HostCompute, cached: usize) -> LoadOptions {
    (options.host_expert_layers, options.host_compute) = (usize::MAX, compute);
    options.expert_cache = Some(2 * cached * EXPERT);
    options
}

#[test]
fn cached_streamed_and_missed_experts_match_transformers_under_validation() {
    let gpus = Gpus::open(2);
    for (name, compute, cached, batch, split_mode) in [
        ("granitemoe", HostCompute::Gpu, 1, 1, SplitMode::Layer),
        ("granitemoe", HostCompute::Cpu, 4, 1, SplitMode::Layer),
        ("granitemoe", HostCompute::Gpu, 4, 10, SplitMode::Layer),
        ("granitemoe", HostCompute::Cpu, 2, 10, SplitMode::Tensor),
        ("granitemoe", HostCompute::Gpu, 2, 1, SplitMode::Tensor),
        ("qwen35moe", HostCompute::Cpu, 1, 1, SplitMode::Layer),
        ("gpt-oss", HostCompute::Auto, 1, 10, SplitMode::Layer),
    ] {
        let mut options = in_ram(options(&gpus), compute, cached);
        (options.batch, options.split_mode) = (Some(batch), split_mode);
        let family = Family::named(name);
        family.check(&family.load(&options));
    }
}

#[test]
fn a_prompt_sends_only_the_experts_that_are_not_cached() {
    let (gpus, family) = (Gpus::open(1), Family::named("granitemoe"));
    let mut session = family.load(&in_ram(options(&gpus), HostCompute::Gpu, 3)).session().unwrap();
    let mut sent = || {
        let before = internal::traffic(&session).uploaded_bytes;
        session.clear();
        // Equal tokens have equal values, so they all take the same three experts in each layer.
        session.feed_with_logits(&[5; 20], |_| {}).unwrap();
        (internal::traffic(&session).uploaded_bytes - before) / EXPERT
    };
    assert_eq!([sent(), sent()], [2 * (7 + 3), 2 * (7 - 3)]);
}

#[test]
fn a_kv_cache_in_ram_gives_the_same_logits() {
    let run = Bench::new(11).run(&[AMD], "-b 10 -nkvo");
    assert!(run.output.status.success(), "{}", run.stderr());

    let (gpus, family) = (Gpus::open(1), Family::named("qwen35"));
    let mut options = options(&gpus);
    options.host_kv_cache = true;
    let model = family.load(&options);
    assert_eq!(model.plan().devices[0].host_cache_layers.len(), 1);
    family.check(&model);
}

#[test]
fn sessions_on_several_threads_share_a_tensor_split_and_a_device_may_take_part_twice() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(12));
    for devices in [[0, 1], [0, 0]] {
        let mut options = options(&devices.map(|device| Arc::clone(&gpus[device])));
        (options.split_mode, options.batch, options.sessions) = (SplitMode::Tensor, Some(1), 3);
        let model = vkinfer::Model::load(vkinfer::Source::memory(tiny.gguf().bytes()), &options).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert_close(&logits(&model, &tokens), &tiny.logits(&tokens)));
            }
        });
    }
}

/// A mixture's folder, and a cache that lasts from run to run.
struct Mixture {
    family: Family,
}

impl Mixture {
    fn new() -> Self {
        Self { family: Family::named("granitemoe") }
    }

    /// Checks the last logits, if it succeeds with all tokens.
    fn run(&self, gpus: &[&str], count: usize, flags: &str) -> Run {
        let folder = self.family.folder.path();
        let [model, out] = [folder.to_owned(), folder.join("out.npy")].map(|it| it.display().to_string());
        let ids = Vec::from_iter(Family::tokens()[..count].iter().map(u32::to_string)).join(",");
        let arguments = ["logits", "-m", &model, "--tokens", &ids, "--out", &out, "-c", "32", "--pin", "on"];
        let run = Run::new(gpus, &Vec::from_iter(arguments.into_iter().chain(flags.split(' '))), &folder.join("cache"));
        if run.output.status.success() && count == Family::tokens().len() {
            let bytes = fs::read(out).unwrap();
            self.family.check_last(&bytemuck::pod_collect_to_vec(&bytes[bytes.len() - 4 * 40..]));
        }
        run
    }
}

#[test]
fn a_token_takes_at_most_four_submissions_a_card() {
    let mixture = Mixture::new();
    let two_queues = format!("queues=2,{AMD}");
    let cached = format!("--cpu-moe --expert-cache {}", 4 * EXPERT);
    for (gpus, flags) in [
        (&[&*two_queues][..], format!("{cached} --host-compute gpu")),
        (&[NVIDIA], format!("{cached} --host-compute cpu")),
        (&[AMD, NO_IMPORT], TENSOR.to_owned()),
        (&[AMD, NVIDIA], format!("{TENSOR} {cached} --host-compute gpu")),
    ] {
        // The first run tries the kernels.
        let [_, few, many] = [4, 4, 24].map(|count| mixture.run(gpus, count, &format!("-b 1 {flags}")));
        assert!(many.output.status.success(), "{}", many.stderr());
        for gpu in 0..gpus.len() {
            let more = many.count(gpu, "submits") - few.count(gpu, "submits");
            assert!(more <= 4 * 20, "{flags}: {more} submissions for 20 tokens");
        }
    }
}

/// Loses the last GPU at each of the `last` submissions of a run in turn. Those before are the load's.
fn sweep(gpus: &[&str], flags: &str, last: usize) {
    let mixture = Mixture::new();
    let faulty = gpus.len() - 1;
    let count = [(); 2].map(|()| mixture.run(gpus, 12, flags).count(faulty, "submits"))[1];
    let mut failures = 0;
    for nth in count.saturating_sub(last) + 1..=count {
        let broken = format!("lose_at={nth},{}", gpus[faulty]);
        let run = mixture.run(&[&gpus[..faulty], &[&broken]].concat(), 12, flags);
        match run.output.status.code() {
            Some(0) => assert_eq!(run.count(faulty, "losses"), 0, "{broken}: the loss went unreported"),
            Some(1) => assert_mentions(run.stderr(), &[&format!("(Simulated gpu{faulty})"), "was lost"]),
            _ => panic!("{broken}: {:?}", run.output),
        }
        failures += usize::from(!run.output.status.success());
    }
    assert!(failures > 0);
}

/// A streamed prompt, and then a step that decodes.
const OFFLOADED: &str = "-b 10 --cpu-moe --expert-cache 300K --host-compute";

#[test]
fn a_loss_leaves_nothing_waiting_with_experts_in_ram() {
    sweep(&[NVIDIA], &format!("{OFFLOADED} cpu"), 12);
}

#[test]
fn a_loss_leaves_nothing_waiting_on_either_card_of_a_tensor_split() {
    sweep(&[AMD, NVIDIA], &format!("{TENSOR} {OFFLOADED} gpu"), 10);
}

#[test]
fn a_failed_allocation_leaves_nothing_waiting_on_either_card_of_a_tensor_split() {
    let mixture = Mixture::new();
    let flags = format!("{TENSOR} {OFFLOADED} cpu");
    let count = [(); 2].map(|()| mixture.run(&[AMD, NVIDIA], 24, &flags).count(1, "allocations"))[1];
    for nth in 1..=count {
        let run = mixture.run(&[AMD, &format!("fail_alloc={nth},{NVIDIA}")], 24, &flags);
        assert!(run.output.status.success() || run.stderr().contains("ran out of memory"), "{nth}: {:?}", run.output);
    }
}

#[test]
fn weights_whose_import_slows_submissions_go_to_the_drivers_memory_once() {
    let bench = Bench::new(1);
    let costly = format!("walk=200,{AMD}");
    let run = bench.run(&[&costly], "-b 1 -ngl 0 --host-compute gpu -v");
    assert_mentions(run.stderr(), &["host memory is staged: importing its weights slowed each submission"]);
    assert!(run.output.status.success() && !run.stderr().contains("not pinned"), "{}", run.stderr());
    let forced = bench.run(&[&costly], "-b 1 -ngl 0 --host-compute gpu --pin on");
    let in_driver = run.count(0, "host_peak") - forced.count(0, "host_peak");
    assert!(forced.count(0, "imported_peak") > 2_400_000 && in_driver > 2_400_000, "{in_driver}");
}
