//! Attention, and the writes to its cache.

use std::f32::consts::LOG2_E;

use super::Lowering;
use crate::{
    Result,
    backend::{
        BUFFER_ALIGNMENT, Buffer, Cache, CacheType,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            steps::{Adjustment, NewHeads, Rotation, Target},
            variants::{Problem, Variant},
        },
    },
    graph::{Heads, Value},
};

impl Lowering<'_> {
    /// The part of a cache that this program can reach.
    fn cache(&self, heads: Heads, number: usize) -> Result<Cache> {
        let (cache, row_bytes) =
            (&self.bindings.caches[&number], self.bindings.cache_type.row_bytes(heads.cache_width()));
        let bytes = cache.rows(row_bytes).min(self.bindings.context) * row_bytes;
        Ok(Cache::new(cache.keys.slice(0, bytes)?, cache.values.slice(0, bytes)?))
    }

    pub(super) fn target(&self, target: Target, heads: Heads, cache: usize) -> Result<Buffer> {
        match target {
            Target::Value(value) => self.value(value),
            Target::Keys => Ok(self.cache(heads, cache)?.keys),
            Target::Values => Ok(self.cache(heads, cache)?.values),
        }
    }

    /// `RING`: the rows of a cache that wraps around, or else zero.
    pub(super) fn ring(&self, heads: Heads, cache: usize) -> usize {
        let row_bytes = self.bindings.cache_type.row_bytes(heads.cache_width());
        heads.window.map_or(0, |_| self.bindings.caches[&cache].rows(row_bytes))
    }

    fn caching(&self, kernel: Kernel, heads: Heads, cache: usize) -> Kernel {
        kernel
            .with(Constant::Columns, heads.cache_width())
            .with(Constant::CacheBits, self.bindings.cache_type.bits())
            .with(Constant::Ring, self.ring(heads, cache))
    }

    pub(super) fn finish_heads(
        &mut self,
        parts: &[(Value, Target)],
        adjustment: Adjustment,
        rotation: Rotation,
        heads: Heads,
        cache: usize,
    ) -> Result<()> {
        let (operation, vectors, epsilon): (u32, Result<Vec<_>>, _) = match adjustment {
            Adjustment::None => (0, Ok(Vec::new()), 0.0),
            Adjustment::Biases(biases) => (1, biases.iter().map(|&bias| self.vector(Some(bias))).collect(), 0.0),
            Adjustment::Norms(norms) => {
                let whole_rows = norms.iter().any(|norm| norm.gain.columns != heads.size);
                (
                    2 + u32::from(whole_rows),
                    norms.iter().map(|&norm| self.gains(Some(norm))).collect(),
                    norms[0].epsilon,
                )
            }
        };
        let (matrices, formats): (Vec<_>, Vec<_>) = vectors?.into_iter().unzip();
        let [(kernel, for_queries), (_, for_keys)] =
            [heads.queries, heads.keys].map(|count| self.per_row("finish_heads", self.tokens * count, 0));
        let kernel = self
            .caching(self.rotating(kernel, rotation), heads, cache)
            .with(Constant::Group, heads.queries / heads.keys)
            .with(Constant::Operation, operation)
            .with(Constant::VectorFormat, formats.first().copied().unwrap_or(0));
        let raw = |part: usize| self.or_step(parts.get(part).map(|part| part.0));
        let inputs = vec![raw(0)?, raw(1)?, self.value(rotation.angles)?, self.step()?, raw(2)?];
        let outputs = parts.iter().map(|part| self.target(part.1, heads, cache)).collect::<Result<_>>()?;
        let groups = for_queries + (parts.len() - 1) * for_keys;
        self.push(Dispatch {
            matrices,
            ..Dispatch::new(kernel, groups, parameters![self.tokens, epsilon], inputs, outputs)
        });
        Ok(())
    }

    pub(super) fn store(&mut self, k: Value, v: Value, heads: Heads, cache: usize) -> Result<()> {
        let span = if self.bindings.cache_type == CacheType::F16 { 2 } else { 32 };
        let (kernel, groups) = self.per_item("store_cache", self.tokens * heads.cache_width() / span);
        let Cache { keys, values } = self.cache(heads, cache)?;
        let inputs = vec![self.value(k)?, self.value(v)?, self.step()?];
        self.push(Dispatch::new(
            self.caching(kernel, heads, cache),
            groups,
            parameters![self.tokens],
            inputs,
            vec![keys, values],
        ));
        Ok(())
    }

    pub(super) fn attend(
        &mut self,
        q: Value,
        new_heads: Option<NewHeads>,
        heads: Heads,
        cache: usize,
        out: Value,
    ) -> Result<()> {
        let (tokens, group) = (self.tokens, heads.queries / heads.keys);
        let variant = (self.choose)(Problem::Attention { heads, cache_type: self.bindings.cache_type, tokens });
        let blocks = |queries: u32| heads.keys * (tokens * group).div_ceil(queries as usize);
        let rows = tokens * heads.queries;
        let (kernel, groups, splits, depth) = match (variant, self.hardware.matrices) {
            (Variant::Attend { workgroup, lanes, queries, depth, split }, _) => {
                let teams = workgroup / lanes;
                let wanted = self.hardware.busy_invocations() / (blocks(queries) * lanes as usize);
                let room = self.layout.partials.len().saturating_sub(BUFFER_ALIGNMENT) / (rows * (4 * heads.size + 8));
                let splits =
                    wanted.clamp(1, self.hardware.most_key_splits()).next_multiple_of(teams as usize).min(room);
                let splits = if split { splits.max(1) } else { 1 };
                let kernel = Kernel::new(variant.shader(), workgroup)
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
                let kernel = self.cooperative(variant.shader(), subgroups, shape);
                (
                    kernel.with(Constant::Lanes, self.hardware.widest_team() / shape.m),
                    blocks(subgroups * shape.m),
                    1,
                    depth,
                )
            }
            _ => unreachable!("{variant} is no candidate for attention"),
        };
        let window = heads.window.unwrap_or(0);
        let sized = |kernel: Kernel| {
            kernel.with(Constant::HeadSize, heads.size).with(Constant::Depth, depth).with(Constant::Window, window)
        };

        let Cache { keys, values } = self.cache(heads, cache)?;
        let out = vec![self.value(out)?];
        let outputs = match splits {
            1 => out.clone(),
            _ => self.divide(&self.layout.partials, splits * rows * 4 * heads.size, splits * rows * 8)?,
        };
        let kernel = sized(self.caching(kernel, heads, cache)).with(Constant::Group, group);
        let epsilon = new_heads.map_or(0.0, |new| new.norms[0].epsilon);
        let parameters = parameters![tokens, splits, heads.scale * LOG2_E, epsilon];
        let inputs = vec![self.value(q)?, keys.clone(), values, self.step()?];
        let mut dispatch = Dispatch::new(kernel, groups, parameters, inputs, outputs.clone());
        dispatch.cost = (2 * rows * heads.size * heads.cache_rows(self.bindings.context, 1)) as f64;
        if let Some(NewHeads { k, norms, rotation }) = new_heads {
            // As new_heads.glsl binds them.
            let (query_gains, format) = self.gains(Some(norms[0]))?;
            dispatch.kernel = self.rotating(dispatch.kernel, rotation).with(Constant::VectorFormat, format);
            dispatch.matrices = vec![query_gains, self.gains(Some(norms[1]))?.0, self.value(k)?];
            dispatch.inputs.push(self.value(rotation.angles)?);
            dispatch.outputs.resize(2, outputs[0].clone());
            dispatch.outputs.push(keys);
        }
        self.push(dispatch);
        if splits > 1 {
            let (kernel, groups) = self.per_item("merge_splits", rows * heads.size / 4);
            let inputs = [outputs, vec![self.step()?]].concat();
            self.push(Dispatch::new(sized(kernel), groups, parameters![tokens, splits, rows], inputs, out));
        }
        Ok(())
    }
}
