//! The choice of blocks for sparse attention.

use super::Lowering;
use crate::{
    Result,
    backend::{
        Buffer, Cache,
        vulkan::kernel::{Constant, Dispatch, Kernel, parameters},
    },
    error::require,
    graph::SelectBlocks,
};

impl Lowering<'_> {
    /// The cache already holds the step's keys.
    pub(super) fn select_blocks(&mut self, select: SelectBlocks, out: Buffer) -> Result<()> {
        let SelectBlocks { q, heads, block_rows, count, cache, .. } = select;
        let blocks = self.bindings.context.div_ceil(block_rows);
        let scores = self.scratch(&self.layout.partials)?;
        let together = scores.len() / (4 * blocks);
        require!(together > 0, "sparse attention cannot choose among {blocks} blocks; lower the context size");

        let (scoring, groups) = self.per_item("score_blocks", blocks);
        let scoring = self
            .caching(scoring, heads, cache)
            .with(Constant::HeadSize, heads.size)
            .with(Constant::Group, heads.queries)
            .with(Constant::Depth, block_rows);
        let selection = Kernel::new("select_blocks", self.hardware.workgroup(128)).with(Constant::Depth, block_rows);
        for first_token in (0..self.tokens).step_by(together) {
            let tokens = together.min(self.tokens - first_token);
            for (shard, Cache { keys, .. }) in self.cache(heads, cache)?.into_iter().enumerate() {
                // In the places of attention's parameters, since the kernel reads the cache as that does.
                let parameters = parameters![1u32, count, 1f32, 0f32, first_token, groups, blocks, shard];
                let inputs = vec![self.value(q)?, keys.clone(), keys, self.step()?];
                let dispatch =
                    Dispatch::new(scoring.clone(), tokens * groups, parameters, inputs, vec![scores.clone()]);
                self.push(Dispatch { cost: (tokens * blocks * heads.queries * heads.size) as f64, ..dispatch });
            }
            let parameters = parameters![first_token, blocks, count];
            let inputs = vec![scores.clone(), self.step()?];
            self.push(Dispatch::new(self.positional(selection.clone()), tokens, parameters, inputs, vec![out.clone()]));
        }
        Ok(())
    }
}
