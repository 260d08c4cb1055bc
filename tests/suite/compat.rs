//! Programs that were written against a release keep working.

use std::panic::{RefUnwindSafe, UnwindSafe};

use assert_cmd::Command;
use vkinfer::{DType, Source, Tokenizer};

use crate::{
    command_line::{Desk, finish},
    support::{
        assert_mentions,
        families::Family,
        scripted::{END, letters, scripted},
        tiny::Tiny,
    },
};

/// Through cargo, which does not build examples for every selection of tests.
pub fn run_example(desk: &Desk, name: &str, arguments: &[&str]) -> String {
    finish(&mut example(desk, name, arguments), 0).out
}

fn example(desk: &Desk, name: &str, arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    cargo.args(["run", "--quiet", "--locked", "--manifest-path", manifest, "--example", name, "--"]).args(arguments);
    // Cargo sets these for the test, and some build scripts would run again on seeing them.
    for (key, _) in
        std::env::vars().filter(|(key, _)| key.starts_with("CARGO_PKG_") || key.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(key);
    }
    desk.prepare(&mut cargo);
    cargo
}

/// What the largest of the reference logits spell, token after token.
fn greedy_text(tiny: &Tiny, prompt: &str, count: usize) -> String {
    let tokenizer = Tokenizer::open(Source::memory(tiny.gguf().bytes())).unwrap();
    let mut tokens = tokenizer.encode_prompt(prompt).unwrap();
    for _ in 0..count {
        let logits = tiny.logits(&tokens);
        let last = logits.chunks(logits.len() / tokens.len()).next_back().unwrap();
        tokens.push((0..last.len()).max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap() as u32);
    }
    let reply = &tokens[tokens.len() - count..];
    assert!(!reply.contains(&END), "choose a prompt whose reply goes on");
    format!("{}\n", tokenizer.decode(reply))
}

#[test]
fn the_released_examples_follow_the_reference_logits() {
    let desk = Desk::new();
    // The interpreter has no divisors for its angles.
    let tiny = Tiny::new(&[DType::Q8_0], false);
    desk.write("plain.gguf", tiny.gguf().bytes());
    let expected = greedy_text(&tiny, "hi", 8);
    assert_eq!(run_example(&desk, "released_from_memory", &["plain.gguf", "hi", "8"]), expected);
    assert_eq!(run_example(&desk, "released_own_backend", &["plain.gguf", "hi"]), expected);
    assert_eq!(run_example(&desk, "own_backend", &["plain.gguf", "hi"]), expected);
}

#[test]
fn a_released_backend_is_given_nothing_that_came_later() {
    let desk = Desk::new();
    for (name, op) in [("lfm2", "Multiply"), ("glm4moe", "RouteSigmoid")] {
        let family = Family::named(name);
        let arguments = [family.folder.path().to_str().unwrap(), "hi"];
        let refusal = finish(&mut example(&desk, "released_own_backend", &arguments), 1);
        assert_mentions(refusal.err, &[&format!("interpreter cannot compute {op}")]);
    }
    for dtype in [DType::NVFP4, DType::TQ1_0, DType::TQ2_0, DType::Q1_0, DType::Q2_0, DType::F8_E4M3] {
        desk.write("later.gguf", Tiny::new(&[dtype], true).gguf().bytes());
        let refusal = finish(&mut example(&desk, "released_own_backend", &["later.gguf", "hi"]), 1);
        assert_mentions(refusal.err, &["interpreter cannot compute", dtype.name()]);
    }
}

#[test]
fn the_released_chat_example_answers() {
    let desk = Desk::new();
    desk.write("scripted.gguf", scripted(&[&letters("Yes"), &[END]]).bytes());
    assert_eq!(run_example(&desk, "released_generate", &["scripted.gguf", "Is it?"]), "Yes\n");
}

#[test]
fn the_released_example_of_shared_weights_attends() {
    // Token t has 64 numbers of t / 8, and values of twice that. Its score for token s is 64 / 8 * t * s / 64.
    let attended = [1, 2, 3].map(|t| {
        let odds = |s: i32| (f64::from(t * s) / 8.0).exp();
        (1..=t).map(|s| odds(s) * f64::from(s) / 4.0).sum::<f64>() / (1..=t).map(odds).sum::<f64>()
    });
    let printed = run_example(&Desk::new(), "released_shared_weights", &[]);
    assert!(printed.ends_with(&format!(": {attended:.3?}\n")), "{printed}");
}

/// A private field can take one of these away without a word. This fails to compile if it does.
const _: () = {
    const fn is_plain_data<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    const fn is_shareable<T: Send + Sync + Unpin>() {}
    const fn is_movable<T: Send + Unpin>() {}
    macro_rules! each {
        ($check:ident: $($name:ty),+) => { $($check::<$name>();)+ };
    }
    use backend::vulkan;
    use vkinfer::*;
    each!(is_plain_data: Canceller, DType, DevicePlan, GenerateOptions, HostCompute, LoadMode, Message, ModelInfo);
    each!(is_plain_data: PinMode, Plan, Progress, Rung, Sampler, Sampling, SplitMode, SplitTrial, StopReason);
    each!(is_plain_data: backend::CacheType, backend::Capabilities, backend::Step<'static>);
    each!(is_plain_data: graph::Experts, graph::Graph, graph::Heads, graph::Node, graph::Norm, graph::Op, graph::Weight);
    each!(is_plain_data: vulkan::Check, vulkan::CheckOptions, vulkan::DeviceInfo, vulkan::Timing, vulkan::Trial);
    each!(is_shareable: Devices, Error, HostRegion, LoadOptions, Model, ModelFile, OnProgress, ReadGuard, WriteGuard);
    each!(is_shareable: Tokenizer, hub::Hub, graph::Builder, backend::cpu::CpuBackend);
    each!(is_shareable: backend::Bindings, backend::Buffer, backend::Cache, backend::Shard, backend::Transfer);
    each!(is_shareable: vulkan::Validation, vulkan::VulkanBackend, vulkan::VulkanOptions);
    each!(is_plain_data: EngineOptions, EngineStats, Logprobs, Request, RequestId);
    each!(is_movable: Engine, Event, Generation<'static>, Session, Source, Box<dyn backend::Program>, Box<dyn backend::Pending>);
};
