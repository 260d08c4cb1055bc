//! What goes where, on pretended cards.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use vkinfer::{Error, HostCompute, LoadOptions, ModelFile, PinMode, Plan, Source, backend::cpu::CpuBackend, graph::Op};

use crate::support::{
    assert_close, assert_mentions, assert_within,
    devices::{Altered, Gpus, cards},
    logits, options,
    tiny::Tiny,
    tokens,
};

const KIB: usize = 1024;
/// Of the usual tiny model: Q8_0 matrices and F32 vectors.
const LAYER: usize = (2 * 512 + 2 * 128 + 3 * 512) * 256 / 32 * 34 + 2 * 1024;
const TABLE: usize = 301 * 256 / 32 * 34;
/// Keys and values of 128 halves, in 3 layers.
const POSITION: usize = 3 * 2 * 256;

fn file() -> ModelFile {
    ModelFile::open(Source::memory(Tiny::usual().gguf().bytes())).unwrap()
}

fn automatic(devices: &[Arc<Altered>]) -> LoadOptions {
    let mut options = options(devices);
    (options.tensor_split, options.context) = (None, None);
    options
}

fn plan(memories: &[usize], choose: impl FnOnce(&mut LoadOptions)) -> Result<Plan, Error> {
    let mut options = automatic(&cards(memories));
    choose(&mut options);
    file().plan(&options)
}

fn layers(plan: &Plan) -> Vec<(usize, usize)> {
    plan.devices.iter().map(|it| (it.device, it.layers.len())).collect()
}

#[test]
fn a_model_stays_on_the_first_card_that_holds_it() {
    let plan = plan(&[1024 * KIB, 64 << 20, 64 << 20], |_| {}).unwrap();
    assert_eq!((layers(&plan), plan.host_bytes, plan.context), (vec![(1, 3)], 0, 8192));
}

#[test]
fn the_default_context_is_what_fits() {
    let plan = plan(&[3 * LAYER + TABLE + 4 * KIB + 5200 * POSITION + 512 * KIB], |_| {}).unwrap();
    // A twentieth of the card is left to other programs.
    assert_eq!((plan.context, plan.host_bytes), (4608, 0));
}

#[test]
fn a_run_of_layers_gets_its_scratch_even_if_that_is_more_than_the_whole_models() {
    let devices = [(); 2].map(|()| {
        Altered::card(64 << 20, |it| {
            it.extra_scratch = |graph| {
                usize::from(graph.nodes().iter().any(|it| matches!(it.op, Op::Embed { .. }))) * (1 << 20)
                    / graph.nodes().len()
            };
        })
    });
    let mut options = options(&devices);
    options.tensor_split = Some(vec![1.0, 2.0]);
    assert_close(&logits(&file().load(&options).unwrap(), &tokens(10)), &Tiny::usual().logits(&tokens(10)));
}

#[test]
fn several_sessions_share_what_fits() {
    let devices = cards(&[16 << 20]);
    let mut options = automatic(&devices);
    options.sessions = 3;
    let model = file().load(&options).unwrap();
    let sessions = [(); 3].map(|()| model.session().unwrap());
    assert!(sessions[0].context() >= 2048 && devices[0].allocated.load(Relaxed) <= 16 << 20);
}

#[test]
fn a_model_too_large_for_one_card_is_shared_by_capacity() {
    let plan = plan(&[1000 * KIB, 1900 * KIB], |it| it.context = Some(64)).unwrap();
    assert_eq!((layers(&plan), plan.host_bytes), (vec![(0, 1), (1, 2)], 0));
}

#[test]
fn what_the_cards_cannot_hold_stays_in_ram() {
    let plan = plan(&[500 * KIB, 1000 * KIB], |it| it.context = Some(64)).unwrap();
    assert!(plan.host_bytes > LAYER);
    assert!(
        plan.devices.iter().all(|it| (it.budget_bytes * 9 / 10..=it.budget_bytes).contains(&it.total_bytes)),
        "{plan:#?}"
    );
}

#[test]
fn an_integrated_gpu_takes_only_what_the_card_cannot() {
    for (memory, expected) in [(64 << 20, vec![(1, 3)]), (1900 * KIB, vec![(0, 1), (1, 2)])] {
        let mut devices = cards(&[memory]);
        devices.insert(0, Altered::new(Arc::new(CpuBackend::new()), |_| {}));
        let mut options = automatic(&devices);
        options.context = Some(64);
        assert_eq!(layers(&file().plan(&options).unwrap()), expected);
    }
}

#[test]
fn an_integrated_gpus_own_heap_comes_first_and_the_plan_says_what_computes_with_the_rest() {
    let plan = |memory, pin| {
        let own_heap = |it: &mut Altered| (it.capabilities.unified_memory, it.capabilities.own_heap) = (true, true);
        let mut options = automatic(&[Altered::card(memory, own_heap)]);
        (options.context, options.host_compute, options.pin) = (Some(64), HostCompute::Auto, pin);
        let planned = file().plan(&options).unwrap();
        let loaded = file().load(&options).unwrap();
        // The CPU rounds its inputs.
        assert_within(&logits(&loaded, &tokens(3)), &Tiny::usual().logits(&tokens(3)), 3e-2);
        assert_eq!(planned.devices[0].host_compute, loaded.plan().devices[0].host_compute);
        (planned.host_bytes > 0, planned.devices[0].host_compute)
    };
    assert_eq!(plan(64 << 20, PinMode::Off), (false, HostCompute::Gpu));
    assert_eq!(plan(1900 * KIB, PinMode::On), (true, HostCompute::Gpu));
    assert_eq!(plan(1900 * KIB, PinMode::Off), (true, HostCompute::Cpu));
}

#[test]
fn shares_layer_counts_and_budgets_are_obeyed() {
    let large = [64 << 20; 3];
    assert_eq!(layers(&plan(&large, |it| it.tensor_split = Some(vec![1.0, 0.0, 2.0])).unwrap()), [(0, 1), (2, 2)]);
    for (kept, on_host) in [(0, 3 * (LAYER - 2 * KIB) + TABLE), (2, LAYER - 2 * KIB), (3, 0), (99, 0)] {
        assert_eq!(plan(&large, |it| it.gpu_layers = Some(kept)).unwrap().host_bytes, on_host, "{kept}");
    }
    let capped =
        plan(&large[..2], |it| (it.vram_budget, it.context) = (vec![1000 * KIB, 1900 * KIB], Some(64))).unwrap();
    assert_eq!(layers(&capped), [(0, 1), (1, 2)]);
}

#[test]
fn what_cannot_fit_fails_before_any_upload_with_numbers_and_flags() {
    type Choice = fn(&mut LoadOptions);
    let cases: [(Choice, &[&str]); 5] = [
        (|it| it.gpu_layers = Some(99), &["CPU needs", "has 1.0 MiB", "the number of GPU layers"]),
        (
            |it| (it.context, it.host_budget) = (Some(8192), Some(4096 * KIB)),
            &["8192 positions 12.0 MiB", "the context size"],
        ),
        (|it| it.host_budget = Some(100 * KIB), &["100 KiB", "the host budget"]),
        (|it| it.tensor_split = Some(vec![1.0; 2]), &["the tensor split has 2 shares for 1"]),
        (|it| it.vram_budget = vec![1, 2], &["the VRAM budget has 2 sizes for 1"]),
    ];
    for (choose, expected) in cases {
        let devices = cards(&[1024 * KIB]);
        let mut options = automatic(&devices);
        choose(&mut options);
        assert_mentions(file().load(&options).unwrap_err(), expected);
        assert_eq!(devices[0].allocated.load(Relaxed), 0);
    }
}

#[test]
fn the_plan_counts_every_byte_that_a_vulkan_device_allocates() {
    let gpus = Gpus::open(2);
    let devices = gpus.altered(|_, _| {});
    let model = file().load(&options(&devices)).unwrap();
    logits(&model, &tokens(10));
    for (planned, device) in model.plan().devices.iter().zip(&devices) {
        assert_eq!(planned.weight_bytes + planned.cache_bytes + planned.scratch_bytes, device.allocated.load(Relaxed));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_cards_run_the_model_within_their_budgets(memories in vec(450 * KIB..4000 * KIB, 1..5)) {
        let devices = cards(&memories);
        let model = file().load(&automatic(&devices)).unwrap();
        assert_close(&logits(&model, &tokens(3)), &Tiny::usual().logits(&tokens(3)));
        prop_assert!(devices.iter().all(|it| it.allocated.load(Relaxed) <= it.memory));
    }
}
