//! Turns fused steps into dispatches. It touches no Vulkan object.

mod attention;
mod blocks;
mod cache;
mod convert;
mod convolution;
mod in_place;
mod mixture;
mod pieces;
mod pointwise;
mod product;
mod recurrence;
mod router;
mod shape;
mod small;

use std::{collections::BTreeMap, ops::Range};

use self::convert::Conversion;
use super::{
    fuse::{CacheWrites, fuse},
    hardware::Hardware,
    kernel::{Constant, Dispatch, Kernel},
    schedule::Command,
    scratch::Layout,
    steps::Fused,
    variants::{Problem, Variant},
};
use crate::{
    DType, Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, CacheType, Pools, Transfer},
    graph::{Graph, Norm, Op, Value, Weight},
};

/// A graph as commands. Before them the host's header must be copied to the start of the scratch.
pub(super) struct Lowered {
    pub commands: Vec<Command>,
    /// The first contents of the header, whose step changes with each run.
    pub header: Vec<u8>,
    pub step: Range<usize>,
}

/// `choose` picks the variant for each problem, from `hardware`'s candidates.
pub(super) fn lower(
    graph: &Graph,
    bindings: &Bindings,
    pools: Option<&Pools>,
    hardware: Hardware,
    choose: &mut dyn FnMut(Problem) -> Variant,
) -> Result<Lowered> {
    let in_shards = pools.is_some_and(|pools| pools.caches.values().any(|pool| pool.shards.len() > 1));
    let is_plain = bindings.cache_type == CacheType::F16 && !in_shards;
    let cache_writes = if is_plain { CacheWrites::Fused } else { CacheWrites::Separate };
    let steps = fuse(graph, bindings.tokens, cache_writes);
    let layout = Layout::new(graph, &steps, bindings.tokens);
    let mut it = Lowering {
        graph,
        bindings,
        pools,
        cache_writes,
        tokens: bindings.tokens,
        hardware,
        choose,
        layout: &layout,
        in_place: in_place::find(graph, bindings)?,
        sorted_for: None,
        converted: None,
        commands: Vec::new(),
    };
    for step in &steps {
        match *step {
            Fused::Node(value) => it.node(value)?,
            Fused::Product(ref product) => it.product(product)?,
            Fused::Norm { x, norm, outlet, last_gain } => it.norm(x, norm, outlet, last_gain)?,
            Fused::Pointwise(ref pointwise) => it.pointwise(pointwise)?,
            Fused::Join(ref join) => it.join(join)?,
            Fused::Mixture(ref mixture) => it.mixture(mixture)?,
            Fused::Convolution(ref convolution) => it.convolution(convolution)?,
            Fused::FinishHeads { ref parts, preparation, rotation, heads, cache } => {
                it.finish_heads(parts, preparation, rotation, heads, cache)?
            }
            Fused::Store { k, v, heads, cache } => it.store(k, v, heads, cache)?,
            Fused::Attend(ref attention) => it.attend(attention)?,
        }
    }
    for (&value, output) in graph.outputs().iter().zip(&bindings.outputs) {
        let result = it.value(value)?;
        if !result.overlaps(output) {
            it.commands.push(Command::Copy(Transfer::new(result, output)?));
        }
    }

    let mut header = vec![0; layout.header_bytes];
    for (&value, range) in &layout.tables {
        if let Op::Angles { frequencies, .. } = &graph.node(value).op {
            let turns = frequencies.iter().map(|&radians| (f64::from(radians) / std::f64::consts::TAU) as f32);
            header[range.clone()].copy_from_slice(bytemuck::cast_slice(&turns.collect::<Vec<_>>()));
        }
    }
    Ok(Lowered { commands: it.commands, header, step: layout.step.clone() })
}

/// So many `spans` of `tokens` tokens each.
#[derive(Clone, Copy)]
struct SpanRun {
    first_token: usize,
    tokens: usize,
    spans: usize,
}

struct Lowering<'a> {
    graph: &'a Graph,
    bindings: &'a Bindings,
    /// For a batch of sequences.
    pools: Option<&'a Pools>,
    cache_writes: CacheWrites,
    tokens: usize,
    hardware: Hardware,
    choose: &'a mut dyn FnMut(Problem) -> Variant,
    layout: &'a Layout,
    /// The inputs and outputs that have no copy in the scratch.
    in_place: BTreeMap<Value, Buffer>,
    /// The size of the tiles that the current mixture's picks have been sorted into.
    sorted_for: Option<usize>,
    /// What the workspace for converted inputs holds, if another product could use it.
    converted: Option<Conversion>,
    commands: Vec<Command>,
}

impl Lowering<'_> {
    fn push(&mut self, dispatch: Dispatch) {
        self.commands.push(Command::Dispatch(dispatch));
    }

    fn scratch(&self, range: &Range<usize>) -> Result<Buffer> {
        self.bindings.scratch.slice(range.start, range.len())
    }

    /// Two bindings, of the given sizes, from one workspace.
    fn divide(&self, workspace: &Range<usize>, first: usize, second: usize) -> Result<Vec<Buffer>> {
        let workspace = self.scratch(workspace)?;
        Ok(vec![workspace.slice(0, first)?, workspace.slice(first.next_multiple_of(BUFFER_ALIGNMENT), second)?])
    }

    fn value(&self, value: Value) -> Result<Buffer> {
        self.in_place.get(&value).map_or_else(|| self.scratch(&self.layout.values[&value]), |it| Ok(it.clone()))
    }

    /// The step fills the slot of a value that a kernel does without.
    fn or_step(&self, value: Option<Value>) -> Result<Buffer> {
        value.map_or_else(|| self.step(), |value| self.value(value))
    }

    fn step(&self) -> Result<Buffer> {
        self.pools.map_or_else(|| self.scratch(&self.layout.step), |pools| pools.used_workspace(self.bindings))
    }

    /// `kernel`, which asks step.glsl where tokens are.
    fn positional(&self, kernel: Kernel) -> Kernel {
        self.pools.into_iter().fold(kernel, |kernel, pools| kernel.with(Constant::Page, pools.page_rows))
    }

    /// Neighbouring spans of one length go into one dispatch.
    fn span_runs(&self) -> Vec<SpanRun> {
        let span_rows = self.pools.map_or(std::slice::from_ref(&self.tokens), |pools| &pools.span_rows);
        let mut next = 0;
        let runs = span_rows.chunk_by(|a, b| a == b).map(|alike| {
            let run = SpanRun { first_token: next, tokens: alike[0], spans: alike.len() };
            next += run.tokens * run.spans;
            run
        });
        runs.collect()
    }

    /// A vector's buffer and `VECTOR_FORMAT`. Without one, the step fills the slot.
    fn vector(&self, weight: Option<Weight>) -> Result<(Buffer, u32)> {
        let Some(weight) = weight else { return Ok((self.step()?, 0)) };
        let format = match weight.dtype {
            DType::F32 => 1,
            DType::F16 => 2,
            _ => 3,
        };
        Ok((self.bindings.weights[&weight.id][0].buffer.clone(), format))
    }

    fn gains(&self, norm: Option<Norm>) -> Result<(Buffer, u32)> {
        let (gains, format) = self.vector(norm.map(|norm| norm.gain))?;
        Ok((gains, format + 4 * u32::from(norm.is_some_and(|norm| norm.plus_one))))
    }

    /// `kernel`, for weights in this format.
    fn reading(&self, kernel: Kernel, dtype: DType) -> Kernel {
        Kernel { format: Some(dtype), ..kernel }.with(Constant::NativeScales, self.hardware.native_scales)
    }

    /// A kernel in which each invocation takes one of `items`, and its workgroups.
    fn per_item(&self, shader: &'static str, items: usize) -> (Kernel, usize) {
        let workgroup = self.hardware.workgroup(64);
        (Kernel::new(shader, workgroup), items.div_ceil(workgroup as usize))
    }

    /// A kernel in which each team takes one of `rows` rows, and its workgroups.
    fn per_row(&self, shader: &'static str, rows: usize, columns: usize) -> (Kernel, usize) {
        let (workgroup, lanes) = (self.hardware.workgroup(64), self.hardware.widest_team());
        let kernel = Kernel::new(shader, workgroup).with(Constant::Lanes, lanes).with(Constant::Columns, columns);
        (kernel.in_subgroups(self.hardware.subgroup), rows.div_ceil((workgroup / lanes) as usize))
    }
}
