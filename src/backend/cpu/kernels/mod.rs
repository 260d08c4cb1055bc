//! The vector kernels. Each call is one thread's share of an operation.
//!
//! No result depends on which other rows or heads are computed in the same call.

/// Repeats `$body` for each index, which is a constant there.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),+] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })+
    };
}

mod attend;
mod attend_prompt;
mod batch;
mod cache_head;
mod floats;
mod formats;
mod gate;
mod panel;
pub(super) mod peaks;
mod rows;
mod scan;
mod simd;
#[cfg(test)]
mod tests;

pub(super) use attend::{Attend, MAX_QUERIES, ScoreBlocks};
pub(super) use attend_prompt::{AttendPrompt, PROMPT_QUERIES, Query};
pub(super) use batch::{BATCH_TOKENS, Batch};
pub(super) use cache_head::Head;
pub(super) use gate::{Gate, SoftCap};
pub(super) use scan::scan_head;
pub(super) use simd::Isa;

use crate::DType;

/// How many bytes ahead weights are asked for. A processor's own prefetcher stops at every page.
const LOOKAHEAD: usize = 2048;

/// Adding this to a small number leaves the nearest integer in the lowest bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Some whole rows of a matrix, times a batch.
pub(super) struct Product<'a> {
    pub dtype: DType,
    pub weights: &'a [u8],
    pub batch: &'a Batch,
    /// Receives the sums of each token, `stride` after those of the one before.
    pub out: &'a mut [f32],
    pub stride: usize,
}

impl Product<'_> {
    pub fn run(self, isa: Isa) {
        macro_rules! by_format {
            ($($float:ident)+, $($quantised:ident)+) => {
                match self.dtype {
                    $(DType::$float => isa.run(floats::Tiles(floats::$float, self)),)+
                    $(DType::$quantised if self.batch.is_panel() => isa.run(panel::Panels(formats::$quantised, self)),)+
                    $(DType::$quantised => isa.run(rows::Rows(formats::$quantised, self)),)+
                }
            };
        }
        by_format!(
            F32 F16 BF16 F8_E4M3,
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4
            IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M
            NVFP4 TQ1_0 TQ2_0 Q1_0 Q2_0
        );
    }

    fn row_bytes(&self) -> usize {
        self.dtype.bytes(self.batch.columns)
    }
}

/// `items`, filled up with zeros.
#[inline(always)]
fn padded<T: Copy + Default, const N: usize>(items: &[T]) -> [T; N] {
    let mut all = [T::default(); N];
    all[..items.len()].copy_from_slice(items);
    all
}
