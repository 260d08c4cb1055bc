//! Attention, and the writes to its cache.

use std::f32::consts::LOG2_E;

use super::Lowering;
use crate::{
    Result,
    backend::{
        BUFFER_ALIGNMENT, Cache, CacheType,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            variants::{Problem, Variant},
        },
    },
    graph::{Heads, Value},
};

/// Each split adds to the serial work of merging them.
const MAX_SPLITS: usize = 64;

impl Lowering<'_> {
    /// The part of a cache that this program can reach.
    pub(super) fn cache(&self, number: usize, width: usize) -> Result<Cache> {
        let Cache { keys, values } = &self.bindings.caches[&number];
        let bytes = self.bindings.context * self.bindings.cache_type.row_bytes(width);
        Ok(Cache::new(keys.slice(0, bytes)?, values.slice(0, bytes)?))
    }

    fn caching(&self, kernel: Kernel, heads: Heads) -> Kernel {
        let bytes = self.bindings.cache_type == CacheType::Q8_0;
        kernel.with(Constant::Columns, heads.cache_width()).with(Constant::ByteCache, bytes)
    }

    pub(super) fn store(&mut self, k: Value, v: Value, heads: Heads, cache: usize) -> Result<()> {
        let span = if self.bindings.cache_type == CacheType::Q8_0 { 32 } else { 2 };
        let (kernel, groups) = self.per_item("store_cache", self.tokens * heads.cache_width() / span);
        let Cache { keys, values } = self.cache(cache, heads.cache_width())?;
        let inputs = vec![self.value(k)?, self.value(v)?, self.step()?];
        self.push(Dispatch::new(
            self.caching(kernel, heads),
            groups,
            parameters![self.tokens],
            inputs,
            vec![keys, values],
        ));
        Ok(())
    }

    pub(super) fn attend(&mut self, q: Value, heads: Heads, cache: usize, out: Value) -> Result<()> {
        let (tokens, group) = (self.tokens, heads.queries / heads.keys);
        let variant = (self.choose)(Problem::Attention { heads, cache_type: self.bindings.cache_type, tokens });
        let blocks = |queries: u32| heads.keys * (tokens * group).div_ceil(queries as usize);
        let rows = tokens * heads.queries;
        let (kernel, groups, splits, depth) = match (variant, self.hardware.matrices) {
            (Variant::Attend { workgroup, lanes, queries, depth, split }, _) => {
                let teams = workgroup / lanes;
                let wanted = self.hardware.busy_invocations() / (blocks(queries) * lanes as usize);
                let room = self.layout.partials.len().saturating_sub(BUFFER_ALIGNMENT) / (rows * (4 * heads.size + 8));
                let splits = wanted.clamp(1, MAX_SPLITS).next_multiple_of(teams as usize).min(room);
                let splits = if split { splits.max(1) } else { 1 };
                let kernel = Kernel::new("attention", workgroup)
                    .in_subgroups(self.hardware.subgroup)
                    .with(Constant::Lanes, lanes)
                    .with(Constant::Queries, queries)
                    .with(Constant::Split, splits > 1);
                let groups = if splits > 1 {
                    blocks(queries) * splits.div_ceil(teams as usize)
                } else {
                    blocks(queries * teams)
                };
                (kernel, groups, splits, depth)
            }
            (Variant::AttendCooperative { subgroups, depth }, Some(shape)) => {
                let kernel = self.cooperative("attention_cooperative", subgroups, shape);
                (
                    kernel.with(Constant::Lanes, self.hardware.widest_team() / shape.m),
                    blocks(subgroups * shape.m),
                    1,
                    depth,
                )
            }
            _ => unreachable!("{variant} is no candidate for attention"),
        };
        let sized = |kernel: Kernel| kernel.with(Constant::HeadSize, heads.size).with(Constant::Depth, depth);

        let Cache { keys, values } = self.cache(cache, heads.cache_width())?;
        let out = vec![self.value(out)?];
        let outputs = match splits {
            1 => out.clone(),
            _ => self.divide(&self.layout.partials, splits * rows * 4 * heads.size, splits * rows * 8)?,
        };
        let kernel = sized(self.caching(kernel, heads)).with(Constant::Group, group);
        let parameters = parameters![tokens, splits, heads.scale * LOG2_E];
        let dispatch = Dispatch::new(
            kernel,
            groups,
            parameters,
            vec![self.value(q)?, keys, values, self.step()?],
            outputs.clone(),
        );
        self.push(Dispatch { cost: (2 * rows * heads.size * self.bindings.context) as f64, ..dispatch });
        if splits > 1 {
            let (kernel, groups) = self.per_item("merge_splits", rows * heads.size / 4);
            let inputs = [outputs, vec![self.step()?]].concat();
            self.push(Dispatch::new(sized(kernel), groups, parameters![tokens, splits, rows], inputs, out));
        }
        Ok(())
    }
}
