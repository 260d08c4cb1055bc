//! Attention over a cache that holds the step's keys and values.

use std::f32::consts::LOG2_E;

use super::{Lowering, SpanRun};
use crate::{
    Result,
    backend::{
        BUFFER_ALIGNMENT, Cache,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, parameters},
            steps::{Attention, NewHeads},
            variants::{MATRIX_VALUE_SLICE, Problem, Variant},
        },
    },
    error::require,
    graph::{Attend, AttentionForm},
};

/// How one span is shared among workgroups.
struct Work {
    kernel: Kernel,
    groups: usize,
    /// Among how many teams the keys are shared.
    splits: usize,
    /// Whether the results are partial, and must be merged.
    is_split: bool,
    depth: u32,
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, attention: &Attention) -> Result<()> {
        let attend = &attention.attend;
        let shards = self.cache(attend.heads, attend.cache)?;
        if shards.len() == 1 && attend.blocks.is_some() {
            // Each token sees keys of its own.
            return self.attend_run(attention, SpanRun { first_token: 0, tokens: 1, spans: self.tokens }, &shards);
        }
        if shards.len() == 1 {
            return self.span_runs().into_iter().try_for_each(|run| self.attend_run(attention, run, &shards));
        }
        // Each shard gives a partial result, and only the kernels for decoding have those. So every token
        // counts as a span of its own, and they go as many at a time as the partial results have room for.
        let together = self.room_for_partials(attend) / shards.len();
        require!(
            together > 0,
            "a cache in {} shards is too large for this device; lower the context size",
            shards.len()
        );
        for first_token in (0..self.tokens).step_by(together) {
            let run = SpanRun { first_token, tokens: 1, spans: together.min(self.tokens - first_token) };
            self.attend_run(attention, run, &shards)?;
        }
        Ok(())
    }

    /// For how many tokens, each in one split.
    fn room_for_partials(&self, attend: &Attend) -> usize {
        let bytes = attend.heads.queries * (4 * attend.value_size() + 8);
        self.layout.partials.len().saturating_sub(BUFFER_ALIGNMENT) / bytes
    }

    fn share_span(&mut self, attend: &Attend, SpanRun { tokens, spans, .. }: SpanRun, shards: usize) -> Work {
        let heads = attend.heads;
        let cache_type = self.bindings.cache_type;
        let variant = (self.choose)(Problem::Attention { heads, latent: attend.form.latent, cache_type, tokens });
        let group = heads.queries / heads.keys;
        let blocks = |queries: u32| heads.keys * (tokens * group).div_ceil(queries as usize);
        match (variant, self.hardware.matrices) {
            (Variant::Attend { workgroup, lanes, queries, depth, split }, _) => {
                let teams = workgroup / lanes;
                let wanted = self.hardware.busy_invocations() / (spans * blocks(queries) * lanes as usize);
                let room = self.room_for_partials(attend) / (spans * tokens * shards);
                let splits =
                    wanted.clamp(1, self.hardware.most_key_splits()).next_multiple_of(teams as usize).min(room);
                let splits = if split { splits.max(1) } else { 1 };
                let is_split = splits * shards > 1;
                let kernel = Kernel::new(variant.shader(), workgroup)
                    .in_subgroups(self.hardware.subgroup)
                    .with(Constant::Lanes, lanes)
                    .with(Constant::Queries, queries)
                    .with(Constant::Split, is_split);
                let groups =
                    if is_split { blocks(queries) * splits.div_ceil(teams as usize) } else { blocks(queries * teams) };
                Work { kernel, groups, splits, is_split, depth }
            }
            (Variant::AttendCooperative { subgroups, depth }, Some(shape)) => {
                let kernel = self.cooperative(variant.shader(), subgroups, shape);
                let kernel = kernel.with(Constant::Lanes, self.hardware.widest_team() / shape.m);
                let groups = blocks(subgroups * shape.m) * attend.value_size().div_ceil(MATRIX_VALUE_SLICE);
                Work { kernel, groups, splits: 1, is_split: false, depth }
            }
            _ => unreachable!("{variant} is no candidate for attention"),
        }
    }

    fn attend_run(&mut self, attention: &Attention, run: SpanRun, shards: &[Cache]) -> Result<()> {
        let &Attention { ref attend, new_heads, out } = attention;
        let &Attend { q, blocks, heads, form, cache, .. } = attend;
        let AttentionForm { latent, sinks, soft_cap, temperature, block_rows } = form;
        let value_size = attend.value_size();
        let SpanRun { first_token, tokens, spans } = run;
        let Work { kernel, groups, splits, is_split, depth } = self.share_span(attend, run, shards.len());
        let window = heads.window.unwrap_or(0);
        let seen_blocks = blocks.map_or(0, |blocks| self.graph.width(blocks));
        let sized = |kernel: Kernel| {
            kernel
                .with(Constant::ValueSize, value_size)
                .with(Constant::Depth, depth)
                .with(Constant::Window, window)
                .with(Constant::BlockRows, blocks.map_or(0, |_| block_rows))
                .with(Constant::SeenBlocks, seen_blocks)
        };
        let kernel = sized(self.caching(kernel, heads, cache))
            .with(Constant::HeadSize, heads.size)
            .with(Constant::Group, heads.queries / heads.keys)
            .with_extras([
                sinks.is_some(),
                soft_cap.is_some(),
                temperature.is_some(),
                new_heads.is_some_and(|new| new.v.is_some()),
            ]);

        let rows = spans * tokens * heads.queries;
        let partial_rows = shards.len() * splits * rows;
        let out = vec![self.value(out)?];
        let outputs = match is_split {
            true => self.divide(&self.layout.partials, partial_rows * 4 * value_size, partial_rows * 8)?,
            false => out.clone(),
        };
        let epsilon = new_heads.map_or(0.0, |new| new.norms[0].epsilon);
        let (beta, period) = temperature.unwrap_or((0.0, 1));
        let most_seen = blocks.map_or(usize::MAX, |_| (seen_blocks + 1) * block_rows);
        let most_seen = most_seen.min(heads.cache_rows(self.bindings.context, 1));
        for (shard, Cache { keys, values }) in shards.iter().enumerate() {
            let parameters = [
                parameters![tokens, splits, heads.scale * LOG2_E, epsilon, first_token, groups, rows, shard],
                parameters![soft_cap.unwrap_or(0.0) * LOG2_E, beta, period],
            ]
            .concat();
            let values = if latent.is_some() { keys } else { values };
            let mut inputs = vec![self.value(q)?, keys.clone(), values.clone(), self.step()?];
            match (blocks, sinks) {
                (Some(blocks), _) => inputs.push(self.value(blocks)?),
                (_, Some(_)) => inputs.push(self.vector(sinks)?.0),
                (None, None) => {}
            }
            let mut dispatch = Dispatch::new(kernel.clone(), spans * groups, parameters, inputs, outputs.clone());
            dispatch.cost = (2 * rows * heads.size * most_seen) as f64;
            if let Some(NewHeads { k, norms, v, rotation }) = new_heads {
                // As new_heads.glsl binds them.
                let (query_gains, format) = self.gains(Some(norms[0]))?;
                dispatch.kernel = self.rotating(dispatch.kernel, rotation).with(Constant::VectorFormat, format);
                dispatch.matrices = vec![query_gains, self.gains(Some(norms[1]))?.0, self.value(k)?];
                dispatch.inputs.push(self.value(rotation.angles)?);
                dispatch.outputs.resize(2, outputs[0].clone());
                dispatch.outputs.push(keys.clone());
                if let Some((v, norm)) = v {
                    dispatch.inputs.extend([self.value(v)?, self.gains(Some(norm))?.0]);
                    dispatch.outputs.push(values.clone());
                }
            }
            self.push(dispatch);
        }
        if is_split {
            let (kernel, groups) = self.per_item("merge_splits", rows * value_size / 4);
            let parameters = parameters![tokens, splits, rows, first_token, heads.queries, shards.len()];
            let inputs = [outputs, vec![self.step()?]].concat();
            self.push(Dispatch::new(sized(self.sharded(kernel, cache)), groups, parameters, inputs, out));
        }
        Ok(())
    }
}
