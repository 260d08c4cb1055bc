//! A program for batches of sequences, and the form in which its kernels get a batch.

use std::any::Any;

use super::program::Recording;
use crate::{
    HostRegion, Result,
    backend::{Batch, BatchLimits, BatchProgram, Pending},
};

/// As in step.glsl: a token's position, where its list of pages starts, and its slot.
const ROW_WORDS: usize = 3;

pub(super) struct VulkanBatchProgram {
    pub recording: Recording,
    /// Where the commands copy the batch from.
    pub header: HostRegion,
    pub limits: BatchLimits,
}

impl Pending for VulkanBatchProgram {
    fn wait(&mut self) -> Result<()> {
        self.recording.wait()
    }
}

impl VulkanBatchProgram {
    fn set_batch(&mut self, batch: &Batch) -> Result<&mut Recording> {
        self.limits.check(batch)?;
        self.recording.wait()?;
        let words = encode(batch, self.limits.page_rows);
        self.header.slice(0, 4 * words.len())?.write()?.copy_from_slice(bytemuck::cast_slice(&words));
        Ok(&mut self.recording)
    }
}

impl BatchProgram for VulkanBatchProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.set_batch(batch)?.submit()
    }

    fn for_timeline(&mut self, batch: &Batch) -> Result<Option<&mut dyn Any>> {
        Ok(Some(self.set_batch(batch)?))
    }
}

fn encode(batch: &Batch, page_rows: usize) -> Vec<u32> {
    let count: usize = batch.spans.iter().map(|span| span.rows).sum();
    let mut words = [&[count as u32], &batch.tokens[..]].concat();
    // A graph without an embedding may be given any number of tokens.
    words.resize(1 + count, 0);
    let mut lists = Vec::new();
    for span in &batch.spans {
        let list_start = (1 + ROW_WORDS) * count + lists.len();
        for position in span.position..span.end() {
            words.extend([position, list_start, span.slot].map(|word| word as u32));
        }
        lists.extend_from_slice(&span.pages[..span.end().div_ceil(page_rows)]);
    }
    words.append(&mut lists);
    words
}
