//! The descriptor sets of one program: one for each dispatch, written once.
#![allow(unsafe_code)]

use std::sync::Arc;

use ash::vk;

use super::{
    kernel::{Dispatch, INPUT_SLOTS, MATRIX_SLOTS, OUTPUT_SLOTS, STORAGE_BUFFERS},
    pipelines::Pipelines,
};
use crate::{
    Result,
    backend::{BUFFER_ALIGNMENT, Buffer},
};

pub(super) struct Descriptors {
    pipelines: Arc<Pipelines>,
    pool: vk::DescriptorPool,
}

impl Descriptors {
    pub fn new(pipelines: &Arc<Pipelines>, dispatches: usize) -> Result<Self> {
        let (device, sets) = (&pipelines.device, dispatches.max(1) as u32);
        let sizes = [vk::DescriptorPoolSize {
            ty: vk::DescriptorType::STORAGE_BUFFER,
            descriptor_count: sets * STORAGE_BUFFERS,
        }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(sets).pool_sizes(&sizes);
        // SAFETY: `info` outlives the call.
        let pool = unsafe { device.raw.create_descriptor_pool(&info, None) };
        Ok(Self { pipelines: pipelines.clone(), pool: pool.map_err(device.failed("creating descriptors"))? })
    }

    pub fn bind(&mut self, dispatch: &Dispatch) -> Result<vk::DescriptorSet> {
        let device = &self.pipelines.device;
        let layouts = [self.pipelines.set_layout];
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.pool).set_layouts(&layouts);
        // SAFETY: `&mut self` is the only access to the pool.
        let set =
            unsafe { device.raw.allocate_descriptor_sets(&info) }.map_err(device.failed("creating descriptors"))?[0];

        let Dispatch { matrices, inputs, outputs, .. } = dispatch;
        let matrices = self.ranges(if matrices.is_empty() { inputs } else { matrices }, MATRIX_SLOTS)?;
        let (outputs, inputs) = (self.ranges(outputs, OUTPUT_SLOTS)?, self.ranges(inputs, INPUT_SLOTS)?);
        let bindings = [&matrices[..]].into_iter().chain(outputs.chunks(1)).chain(inputs.chunks(1));
        let writes = (0..).zip(bindings).map(|(binding, ranges)| {
            vk::WriteDescriptorSet::default()
                .dst_set(set)
                .dst_binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(ranges)
        });
        // SAFETY: the set is new, and each range is aligned and inside a buffer of this device.
        unsafe { device.raw.update_descriptor_sets(&writes.collect::<Vec<_>>(), &[]) };
        Ok(set)
    }

    /// Widened to aligned ends. A kernel is told how far into its binding a matrix starts.
    fn ranges(&self, buffers: &[Buffer], slots: u32) -> Result<Vec<vk::DescriptorBufferInfo>> {
        let ranges = (0..slots as usize).map(|slot| {
            let buffer = buffers.get(slot).unwrap_or(&buffers[0]);
            let whole = self.pipelines.device.resolve(buffer)?;
            let start = buffer.offset() / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
            let end = (buffer.offset() + buffer.len()).next_multiple_of(16).min(whole.size);
            Ok(vk::DescriptorBufferInfo { buffer: whole.raw, offset: start as u64, range: (end - start) as u64 })
        });
        ranges.collect()
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: the program's commands, which use the sets, are dropped first.
        unsafe { self.pipelines.device.raw.destroy_descriptor_pool(self.pool, None) };
    }
}
