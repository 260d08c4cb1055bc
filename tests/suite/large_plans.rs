//! Plans for models of real shapes, on pretended cards with the limits and the scratch of a Vulkan device.

use std::sync::Arc;

use vkinfer::{Devices, LoadOptions, ModelFile, Plan, Source, backend::Backend, internal::Generated};

use crate::support::{
    assert_mentions,
    devices::{Altered, Gpus},
};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// With the speeds of a middling machine, as if they had been measured.
fn card(gpus: &Gpus, gib: usize) -> Arc<dyn Backend> {
    let card = Altered::new(gpus[0].clone(), |it| {
        // As a driver's budget leaves it.
        it.memory = gib * GIB - 256 * MIB;
        (it.capabilities.max_buffer, it.capabilities.max_binding, it.has_batches) = (GIB, GIB, true);
    });
    for (key, speed) in [("its memory", 450e9), ("its bus", 24e9), ("RAM", 50e9)] {
        card.remember(&format!("best speed of {key}"), speed).unwrap();
    }
    card
}

fn plan(model: Generated, gibs: &[usize], choose: impl FnOnce(&mut LoadOptions)) -> Plan {
    let gpus = Gpus::open(1);
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(gibs.iter().map(|&gib| card(&gpus, gib)).collect());
    options.host_budget = Some(256 * GIB);
    choose(&mut options);
    let plan = ModelFile::open(Source::seekable(model.reader())).unwrap().plan(&options).unwrap();
    println!("{plan:#?}");
    assert!(plan.devices.iter().all(|it| it.total_bytes <= it.budget_bytes) && plan.estimate.is_measured);
    plan
}

#[test]
fn a_mixture_beyond_its_card_gets_an_agents_context_large_steps_and_a_cache_for_every_layer() {
    for (gib, least_cache) in [(8, 2 * GIB), (10, 3 * GIB)] {
        let plan = plan(Generated::QWEN3_30B_A3B, &[gib], |_| {});
        let device = &plan.devices[0];
        assert!(plan.context >= 16_384 && plan.batch >= 2048 && device.expert_cache_bytes >= least_cache);
        assert_eq!((device.host_expert_layers.len(), device.host_matrix_layers.len()), (48, 0));
    }
}

#[test]
fn whole_layers_stay_on_the_card_where_ram_cannot_hold_all_experts() {
    let cached = plan(Generated::QWEN3_30B_A3B, &[10], |_| {});
    let whole = plan(Generated::QWEN3_30B_A3B, &[10], |it| it.host_budget = Some(14 * GIB));
    assert!(whole.host_bytes <= 14 * GIB && whole.devices[0].host_expert_layers.len() < 48 && whole.context >= 16_384);
    assert!(whole.estimate.decode_tps < cached.estimate.decode_tps);
}

#[test]
fn two_cards_cache_about_the_same_share_of_their_layers() {
    let plan = plan(Generated::QWEN3_30B_A3B, &[6, 10], |_| {});
    let [small, large] = [0, 1].map(|device| plan.devices[device].cached_experts);
    assert!(small >= 32 && large >= 32 && small.abs_diff(large) < 32);
}

#[test]
fn the_context_grows_once_the_cache_holds_every_expert_in_ram() {
    let plan = plan(Generated::QWEN3_30B_A3B, &[24], |it| it.host_expert_layers = 1);
    assert_eq!((plan.context, plan.devices[0].cached_experts), (32_768, 128));
    assert_eq!(plan.devices[0].host_expert_layers, [0]);
}

#[test]
fn two_cards_that_just_hold_the_matrices_leave_only_the_table_in_ram() {
    let plan = plan(Generated::QWEN3_32B, &[8, 12], |_| {});
    assert_eq!(plan.host_bytes, 151_936 * 5120 / 256 * 144);
}

#[test]
fn a_default_context_leaves_room_for_a_desktop() {
    for (model, gib, left) in [(Generated::LLAMA_8B, 8, 8 * GIB * 77 / 1000), (Generated::QWEN3_32B, 24, GIB)] {
        let free = gib * GIB - plan(model, &[gib], |_| {}).devices[0].total_bytes;
        assert!((left..left + 128 * MIB).contains(&free), "{free}");
    }
    // A budget is the user's own judgement.
    let plan = plan(Generated::LLAMA_8B, &[8], |it| it.vram_budget = vec![7 * GIB]);
    assert!(plan.devices[0].total_bytes > 7 * GIB - 64 * MIB);
}

#[test]
fn a_context_beyond_the_card_keeps_as_few_layers_of_its_cache_in_ram_as_it_must() {
    let spilled = plan(Generated::LLAMA_70B, &[8], |it| it.context = Some(32_768));
    let device = &spilled.devices[0];
    assert!((20..45).contains(&device.host_cache_layers.len()) && spilled.batch >= 512);
    assert_eq!(device.cache_bytes + device.host_cache_bytes, 80 * 32_768 * 4096);
    assert_mentions(&spilled.warnings[0], &["of the KV cache do not fit in VRAM", "context size"]);

    let forced = plan(Generated::LLAMA_8B, &[8], |it| it.host_kv_cache = true);
    assert_eq!((forced.devices[0].cache_bytes, forced.devices[0].host_cache_layers.len()), (0, 32));
    assert_eq!(forced.warnings, [""; 0]);
}

#[test]
fn a_batch_that_had_to_shrink_is_reported() {
    let plan = plan(Generated::LLAMA_70B, &[48], |it| (it.batch, it.context) = (Some(8192), Some(8192)));
    assert_mentions(&plan.warnings[0], &[&format!("the batch size is {}, not 8192", plan.batch)]);
}

#[test]
fn the_estimate_follows_the_bytes_that_a_token_reads() {
    let plan = plan(Generated::LLAMA_8B, &[24], |_| {});
    // 4.6 GB of matrices and 0.5 GB of keys and values at 450 GB/s, and a millisecond of barriers.
    assert!((75.0..85.0).contains(&plan.estimate.decode_tps));
}

#[cfg(target_os = "linux")]
#[test]
fn weights_beyond_the_free_ram_are_reported_and_said_to_stay_mapped() {
    use std::io::{Read, Write};
    // Only its header takes any room on the disk. Its weights take 250 GiB, more than a machine that runs tests has free.
    let model: Generated = "llama-70b:512".parse().unwrap();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let mut header = Vec::new();
    model.reader().take(MIB as u64).read_to_end(&mut header).unwrap();
    file.write_all(&header).unwrap();
    file.as_file().set_len((model.bytes() + MIB) as u64).unwrap();

    let gpus = Gpus::open(1);
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(vec![card(&gpus, 24)]);
    let plan = ModelFile::open(file.path()).unwrap().plan(&options).unwrap();
    assert_mentions(&plan.warnings[0], &["are to stay in RAM", "read from the disk"]);
    assert_eq!((plan.mode, plan.mapped_bytes), (vkinfer::LoadMode::Mmap, plan.host_bytes));
}
