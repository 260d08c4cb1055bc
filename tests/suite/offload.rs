//! Experts and layers that stay in host memory.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use vkinfer::{
    HostCompute, LoadMode, LoadOptions, Model, ModelFile, PinMode, Rung, Source, SplitMode,
    internal::{self, Traffic},
};

use crate::support::{
    assert_close,
    devices::{Altered, Gpus, Imports, cards},
    families::Family,
    logits, options,
    tiny::Tiny,
    tokens,
};

/// Of the tiny granitemoe: three F32 matrices of 96 by 64. It has 2 layers of 7, and uses 3.
const EXPERT: usize = 3 * 96 * 64 * 4;

fn with_experts_on_host(devices: &[Arc<Altered>], cached: usize) -> LoadOptions {
    let mut options = options(devices);
    (options.host_expert_layers, options.expert_cache) = (usize::MAX, Some(2 * cached * EXPERT));
    options
}

#[test]
fn every_way_of_running_host_weights_matches_transformers() {
    let devices = cards(&[64 << 20; 2]);
    for family in ["granitemoe", "mixtral", "llama", "phi3 long"].map(Family::named) {
        for (pin, mode) in [
            (PinMode::On, LoadMode::Mmap),
            (PinMode::On, LoadMode::Stream),
            (PinMode::Off, LoadMode::Mmap),
            (PinMode::Off, LoadMode::Stream),
        ] {
            for (compute, batch) in [(HostCompute::Gpu, 1), (HostCompute::Cpu, 1), (HostCompute::Auto, 10)] {
                for (split, cached, gpu_layers) in [
                    (SplitMode::Layer, 0, None),
                    (SplitMode::Layer, 1, Some(0)),
                    (SplitMode::Layer, 7, None),
                    (SplitMode::Tensor, 1, Some(1)),
                ] {
                    let mut options = with_experts_on_host(&devices, cached);
                    (options.pin, options.mode, options.host_compute, options.batch) =
                        (pin, mode, compute, Some(batch));
                    (options.split_mode, options.gpu_layers) = (split, gpu_layers);
                    let model = family.load(&options);
                    internal::verify(&model, family.folder.path()).unwrap();
                    family.check(&model);
                }
            }
        }
    }
}

#[test]
fn gpus_stream_and_cache_without_a_race() {
    let (gpus, family) = (Gpus::open(2), Family::named("granitemoe"));
    let devices = gpus.altered(|index, it| it.imports = [Imports::Anything, Imports::Nothing][index]);
    for (pin, compute, cached, batch, gpu_layers) in [
        (PinMode::On, HostCompute::Gpu, 0, 23, Some(0)),
        (PinMode::Off, HostCompute::Gpu, 1, 1, None),
        (PinMode::Off, HostCompute::Cpu, 2, 23, Some(0)),
        (PinMode::On, HostCompute::Cpu, 2, 1, None),
    ] {
        let mut options = with_experts_on_host(&devices, cached);
        (options.pin, options.host_compute, options.batch, options.gpu_layers) =
            (pin, compute, Some(batch), gpu_layers);
        family.check(&family.load(&options));
    }
}

#[test]
fn only_wanted_experts_cross_the_bus_and_cached_ones_no_more() {
    let (devices, family) = (cards(&[64 << 20]), Family::named("granitemoe"));
    let traffic = |cached, steps: &[&[u32]]| -> Traffic {
        let mut options = with_experts_on_host(&devices, cached);
        (options.host_compute, options.pin) = (HostCompute::Gpu, PinMode::Off);
        let mut session = family.load(&options).session().unwrap();
        for step in steps {
            session.clear();
            session.feed(step).unwrap();
            session.logits().unwrap();
        }
        internal::traffic(&session)
    };
    // Equal tokens have equal values, so they all take the same three experts in each layer.
    assert_eq!(traffic(0, &[&[5; 20]]).uploaded_bytes, 2 * 3 * EXPERT);
    // They cross for the step that misses them, and then once more for the cache.
    let cached = traffic(3, &[&[5], &[5], &[5]]);
    assert_eq!((cached.uploaded_bytes, cached.expert_lookups, cached.expert_hits), (2 * 2 * 3 * EXPERT, 18, 12));
}

#[test]
fn experts_leave_the_device_first_and_the_rest_is_their_cache() {
    let family = Family::named("granitemoe");
    let plan = |memory, layers| {
        let mut options = options(&cards(&[memory]));
        (options.batch, options.host_expert_layers) = (Some(1), layers);
        ModelFile::open(family.folder.path()).unwrap().plan(&options).unwrap()
    };
    let all = plan(64 << 20, 0).devices[0].total_bytes;
    let tight = plan(all - EXPERT / 2, 0);
    assert_eq!((tight.host_bytes, tight.devices[0].expert_cache_bytes), (7 * EXPERT, 3 * EXPERT));
    let chosen = plan(64 << 20, 1);
    assert_eq!((chosen.host_bytes, chosen.devices[0].expert_cache_bytes), (7 * EXPERT, 7 * EXPERT));
}

#[test]
fn a_cache_of_a_given_size_pushes_out_as_many_experts_as_it_needs() {
    let family = Family::named("granitemoe");
    let plan = |memory, cache| {
        let mut options = options(&cards(&[memory]));
        (options.batch, options.expert_cache) = (Some(1), cache);
        ModelFile::open(family.folder.path()).unwrap().plan(&options).unwrap().devices.remove(0)
    };
    let tight = plan(64 << 20, None).total_bytes - EXPERT / 2;
    assert!((1..=10).all(|experts| plan(tight, Some(experts * EXPERT)).total_bytes <= tight));
}

#[test]
fn what_cannot_be_pinned_is_staged() {
    let (tiny, tokens) = (Tiny::usual(), tokens(10));
    for (pin, host_memory, share) in
        [(PinMode::Auto, 1 << 20, 0.3..0.6), (PinMode::On, 1 << 20, 1.0..1.1), (PinMode::Off, usize::MAX, 0.0..0.01)]
    {
        let gpus = Gpus::open(1);
        let devices = match pin {
            // This times a submission, which on a busy software device takes any time at all.
            PinMode::Auto => vec![Altered::card(64 << 20, |it| it.host_memory = host_memory)],
            _ => gpus.altered(|_, it| it.host_memory = host_memory),
        };
        let mut options = options(&devices);
        (options.pin, options.gpu_layers) = (pin, Some(0));
        let model = Model::load(Source::memory(tiny.gguf().bytes()), &options).unwrap();
        let device = &model.plan().devices[0];
        assert!(share.contains(&(device.pinned_bytes.unwrap() as f64 / device.host_weight_bytes as f64)), "{device:?}");
        assert!(device.rung == Rung::InPlace && devices[0].host_allocated.load(Relaxed) < 1 << 20);
        crate::support::assert_within(&logits(&model, &tokens), &tiny.logits(&tokens), 2e-2);
    }
}

#[test]
fn pinning_is_undone_where_it_slows_every_submission() {
    let (tiny, tokens) = (Tiny::usual(), tokens(10));
    let devices = [Altered::card(64 << 20, |it| it.imports_slow_copies = true)];
    let mut options = options(&devices);
    (options.pin, options.gpu_layers) = (PinMode::Auto, Some(2));
    let model = Model::load(Source::memory(tiny.gguf().bytes()), &options).unwrap();
    assert_eq!(model.plan().devices[0].pinned_bytes, Some(0));
    assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
}

#[test]
fn an_expert_cache_keeps_to_the_largest_allocation() {
    let family = Family::named("granitemoe");
    let card = [Altered::card(64 << 20, |it| it.capabilities.max_buffer = 4 * EXPERT)];
    let plan = ModelFile::open(family.folder.path()).unwrap().plan(&with_experts_on_host(&card, 7)).unwrap();
    assert_eq!(plan.devices[0].expert_cache_bytes, 2 * 4 * EXPERT);
}
