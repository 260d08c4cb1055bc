//! What the driver's compiler made of each kernel: registers, spills, occupancy and assembly.
#![allow(unsafe_code)]

use std::{collections::BTreeSet, ffi::CStr};

use ash::{khr::pipeline_executable_properties as executables, prelude::VkResult, vk};
use serde::Serialize;

use super::{VulkanBackend, kernel::Constant, variants::Problem};
use crate::{
    DType, Result,
    backend::{
        CacheType,
        check::{Extra, Layer, published_forms},
    },
    error::require,
    graph::{Builder, Heads, MAX_TOP_K},
};

/// One pipeline, as the driver describes it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelStatistics {
    /// The kernel, its weight format and its shape.
    pub kernel: String,
    /// The first batch size at which it is used.
    pub batch: usize,
    /// Invocations in a workgroup.
    pub workgroup: u32,
    /// Whether it is used without tuning.
    pub default: bool,
    /// The driver's own figures, under its own names.
    pub statistics: Vec<(String, f64)>,
    /// The last of the driver's listings: the machine code. Empty if it gives none.
    pub assembly: String,
}

impl VulkanBackend {
    /// Compiles the kernels of an 8B model, dense and with experts, and those that other families add, in each of
    /// `dtypes`. Returns the driver's account of them. Nothing runs. The device must have been opened with `statistics`.
    pub(crate) fn kernel_statistics(&self, dtypes: &[DType], every_variant: bool) -> Result<Vec<KernelStatistics>> {
        let name = &self.device.name;
        require!(
            self.device.statistics,
            "{name} gives no statistics: its driver lacks VK_KHR_pipeline_executable_properties"
        );
        let hardware = self.trust.hardware();
        let (mut seen, mut wanted) = (BTreeSet::new(), Vec::new());
        let (mut round, mut rounds) = (0, 1);
        while round < rounds {
            for &dtype in dtypes {
                let (mut builder, layer) = (Builder::new(), Layer::typical(dtype));
                let table = builder.weight(dtype, 1024, layer.width);
                let (embedded, x) = (builder.embed(table), layer.build(&mut builder));
                let mut x = builder.add(embedded, x);
                let windowed = Heads { window: Some(1024), ..layer.heads };
                for other in [
                    Layer { extra: Extra::Biases, hidden: 768, experts: Some((32, 8)), ..layer },
                    Layer { extra: Extra::HeadNorms, heads: windowed, ..layer },
                ] {
                    let more = other.build(&mut builder);
                    x = builder.add(x, more);
                }
                let others = published_forms(&mut builder, dtype);
                let x = builder.join(x, others, 1);
                builder.top_k(x, MAX_TOP_K);
                let graph = builder.finish()?;
                for (tokens, cache_type) in [1, 2, 4, 8, 16, 32, 64, 512]
                    .into_iter()
                    .flat_map(|it| [(it, CacheType::F16), (it, CacheType::Q8_0), (it, CacheType::Q4_0)])
                {
                    let mut choose = |problem: Problem| {
                        let candidates = hardware.candidates(problem);
                        rounds = if every_variant { rounds.max(candidates.len()) } else { 1 };
                        candidates[round % candidates.len()]
                    };
                    let dispatches = self.survey(&graph, tokens, cache_type, &mut choose)?;
                    wanted.extend(
                        dispatches
                            .into_iter()
                            .filter(|it| seen.insert(it.kernel.clone()))
                            .map(|it| (it, tokens, round == 0)),
                    );
                }
            }
            round += 1;
        }
        self.pipelines.prepare(seen.iter())?;
        let described = wanted.into_iter().map(|(dispatch, batch, default)| {
            let pipeline = self.pipelines.get(&dispatch.kernel)?;
            let (statistics, assembly) = self.describe(pipeline).map_err(self.device.failed("reading statistics"))?;
            let workgroup = dispatch.kernel.constants[&Constant::Workgroup];
            Ok(KernelStatistics { kernel: dispatch.label, batch, workgroup, default, statistics, assembly })
        });
        described.collect()
    }

    fn describe(&self, pipeline: vk::Pipeline) -> VkResult<(Vec<(String, f64)>, String)> {
        let functions = executables::Device::new(&self.device.physical.instance.raw, &self.device.raw);
        let info = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
        // SAFETY: the extension is enabled, and the pipeline was created to capture both.
        let (statistics, mut listings) = unsafe {
            if functions
                .get_pipeline_executable_properties(&vk::PipelineInfoKHR::default().pipeline(pipeline))?
                .is_empty()
            {
                return Ok(Default::default());
            }
            (
                functions.get_pipeline_executable_statistics(&info)?,
                functions.get_pipeline_executable_internal_representations(&info)?,
            )
        };
        let statistics = statistics.iter().map(|it| {
            use vk::PipelineExecutableStatisticFormatKHR as Format;
            // SAFETY: `format` says which member of the union the driver wrote.
            let value = unsafe {
                match it.format {
                    Format::BOOL32 => f64::from(it.value.b32),
                    Format::INT64 => it.value.i64 as f64,
                    Format::UINT64 => it.value.u64 as f64,
                    _ => it.value.f64,
                }
            };
            (it.name_as_c_str().unwrap_or_default().to_string_lossy().into_owned(), value)
        });

        // The first call gave only the listings' sizes.
        let mut texts = Vec::from_iter(listings.iter().map(|listing| vec![0u8; listing.data_size]));
        listings.iter_mut().zip(&mut texts).for_each(|(listing, text)| listing.p_data = text.as_mut_ptr().cast());
        let (fill, mut count) =
            (functions.fp().get_pipeline_executable_internal_representations_khr, listings.len() as u32);
        // SAFETY: each listing points to as many bytes as it says.
        unsafe { fill(self.device.raw.handle(), &info, &mut count, listings.as_mut_ptr()) }.result()?;
        let last = texts.iter().rev().find_map(|text| CStr::from_bytes_until_nul(text).ok());
        Ok((statistics.collect(), last.unwrap_or_default().to_string_lossy().into_owned()))
    }
}
