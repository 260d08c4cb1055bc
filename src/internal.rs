//! What the command line, the benchmarks and the tests need beyond the interface.
//!
//! **None of this is part of the interface.** Any release may change or remove it.

use crate::{
    ChatPrompt, Engine, LoadOptions, Model, ModelFile, ModelInfo, Request, Result, Session, Source, Tokenizer,
    backend::cpu::CpuBackend, tune::speeds,
};
pub use crate::{
    api::{Inspection, TypeTotal},
    backend::{
        ceilings::Ceilings,
        latency::{RoundTrip, SubmissionCosts},
    },
    exec::Traffic,
    source::{NotText, SETTINGS_FILES, decode_text},
    text::REASONING_MARKERS,
    units::Size,
};
#[cfg(feature = "cli")]
pub use crate::{
    generated::Generated,
    load::conditions::{Files, available_memory, resident_bytes},
};

pub fn open_tokenizer(source: impl Into<Source>, pre_tokenizer: Option<&str>) -> Result<Tokenizer> {
    Tokenizer::open_with(source, pre_tokenizer)
}

/// What [`Engine::add`] checks, for a thread that does not have the engine.
pub fn check_request(request: &Request, context: usize, vocabulary: usize) -> Result<()> {
    request.check(context, vocabulary)
}

/// Whether the reply is a series of messages with headers, which only its parser can make readable.
pub fn has_channels(prompt: &ChatPrompt) -> bool {
    prompt.has_channels
}

/// The bytes of a token's text, or of a control token's spelling.
pub fn token_bytes(tokenizer: &Tokenizer, token: u32) -> &[u8] {
    tokenizer.control_spelling(token).map_or(tokenizer.bytes(token), str::as_bytes)
}

pub fn verify(model: &Model, source: impl Into<Source>) -> Result<()> {
    model.verify(source)
}

pub fn prediction_logits(model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    model.prediction_logits(tokens)
}

pub fn adopt_block(file: &mut ModelFile, source: impl Into<Source>) -> bool {
    file.adopt_block(source.into())
}

pub fn decode_bytes(info: &ModelInfo) -> usize {
    info.decode_bytes
}

pub fn prefill_flops(info: &ModelInfo) -> usize {
    info.prefill_flops
}

pub fn traffic(session: &Session) -> Traffic {
    session.traffic()
}

pub fn engine_traffic(engine: &Engine) -> Traffic {
    engine.traffic()
}

/// Measures the devices of `options` unless their speeds are known, so that a plan's estimate rests on them.
pub fn know_speeds(options: &LoadOptions) -> Result<()> {
    let devices = options.open_devices()?;
    if devices.iter().any(|device| speeds::known(&**device).is_none()) {
        speeds::measure(&devices, options.measuring.as_ref())?;
    }
    Ok(())
}

pub fn cpu_ceilings(cpu: &CpuBackend) -> Result<Ceilings> {
    cpu.ceilings()
}

/// Each function calls the method of the same name, which has its description.
pub mod gpu {
    use std::path::Path;

    pub use crate::backend::vulkan::{profile::KernelTime, statistics::KernelStatistics};
    use crate::{
        DType, Result,
        backend::vulkan::{Trial, VulkanBackend, VulkanOptions},
    };

    /// Devices must be opened with this for [`kernel_statistics`].
    pub fn keep_statistics(options: &mut VulkanOptions) {
        options.statistics = true;
    }

    pub fn kernel_statistics(
        gpu: &VulkanBackend,
        dtypes: &[DType],
        every_variant: bool,
    ) -> Result<Vec<KernelStatistics>> {
        gpu.kernel_statistics(dtypes, every_variant)
    }

    pub fn facts(gpu: &VulkanBackend) -> serde_json::Value {
        gpu.facts()
    }

    pub fn features(gpu: &VulkanBackend) -> String {
        gpu.features()
    }

    pub fn avoided_features(gpu: &VulkanBackend) -> Vec<String> {
        gpu.avoided_features()
    }

    pub fn ceilings(gpu: &VulkanBackend) -> Result<super::Ceilings> {
        gpu.ceilings()
    }

    pub fn matrix_ceilings(gpu: &VulkanBackend) -> Result<Vec<(&'static str, f64)>> {
        gpu.matrix_ceilings()
    }

    pub fn time_kernels(gpu: &VulkanBackend, layers: &[(DType, usize)], report: impl FnMut(Trial)) -> Result<()> {
        gpu.time_kernels(layers, report)
    }

    pub fn tuning_file(gpu: &VulkanBackend) -> Option<&Path> {
        gpu.tuning_file()
    }

    pub fn start_profile(gpu: &VulkanBackend) -> Result<()> {
        gpu.start_profile()
    }

    pub fn take_profile(gpu: &VulkanBackend) -> Vec<KernelTime> {
        gpu.take_profile()
    }
}
