pub mod devices;
pub mod families;
pub mod gguf;
pub mod hub;
pub mod puppet;
pub mod scripted;
pub mod served;
pub mod simulated;
pub mod tiny;

use std::sync::Arc;

use vkinfer::{Devices, LoadOptions, Model, backend::Backend};

pub fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index * 7 + 3) % tiny::VOCABULARY as u32).collect()
}

/// A small context, with equal shares on `backends`.
pub fn options<B: Backend + 'static>(backends: &[Arc<B>]) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(backends.iter().map(|backend| backend.clone() as _).collect());
    options.tensor_split = Some(vec![1.0; backends.len()]);
    options.context = Some(64);
    options.warm_up = None;
    // Left alone, these are chosen by timing, which would change the logits: the CPU rounds its inputs.
    (options.host_compute, options.pin) = (vkinfer::HostCompute::Gpu, vkinfer::PinMode::On);
    options
}

pub fn on_cpu() -> LoadOptions {
    options(&[Arc::new(vkinfer::backend::cpu::CpuBackend::reference())])
}

pub fn try_logits(model: &Model, tokens: &[u32]) -> vkinfer::Result<Vec<f32>> {
    let mut all = Vec::new();
    model.session()?.feed_with_logits(tokens, |row| all.extend_from_slice(row))?;
    Ok(all)
}

pub fn logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    try_logits(model, tokens).unwrap()
}

#[track_caller]
pub fn assert_within(found: &[f32], expected: &[f32], relative_error: f32) {
    assert_eq!(found.len(), expected.len());
    let norm = |numbers: &mut dyn Iterator<Item = f32>| numbers.map(|it| it * it).sum::<f32>().sqrt();
    let error = norm(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
    assert!(error <= relative_error, "the relative error is {error}");
}

/// As close as an f16 cache allows.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    assert_within(found, expected, 2e-3);
}

#[track_caller]
pub fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
