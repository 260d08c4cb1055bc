//! Turns fused steps into dispatches. It touches no Vulkan object.

mod attention;
mod product;
mod small;

use std::ops::Range;

use super::{
    fuse::{Fused, fuse},
    kernel::{Constant, Dispatch, Kernel},
    schedule::Command,
    scratch::Layout,
    variants::{Hardware, Problem, Variant},
};
use crate::{
    DType, Result,
    backend::{BUFFER_ALIGNMENT, Bindings, Buffer, Transfer},
    graph::{Graph, Op, Value, Weight},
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
    hardware: Hardware,
    choose: &mut dyn FnMut(Problem) -> Variant,
) -> Result<Lowered> {
    let steps = fuse(graph, bindings.tokens, bindings.cache_type);
    let layout = Layout::new(graph, &steps, bindings.tokens);
    let tokens = bindings.tokens;
    let mut it = Lowering { graph, bindings, tokens, hardware, choose, layout: &layout, commands: Vec::new() };
    for step in &steps {
        match *step {
            Fused::Node(value) => it.node(value)?,
            Fused::Product(ref product) => it.product(product)?,
            Fused::Store { k, v, heads, cache } => it.store(k, v, heads, cache)?,
            Fused::Attend { q, heads, cache, out } => it.attend(q, heads, cache, out)?,
        }
    }
    it.commands.push(Command::Copy(Transfer::new(it.value(graph.output())?, &bindings.output)?));

    let mut header = vec![0; layout.header_bytes];
    for (&value, range) in &layout.tables {
        if let Op::Angles { frequencies, .. } = &graph.node(value).op {
            let turns = frequencies.iter().map(|&radians| (f64::from(radians) / std::f64::consts::TAU) as f32);
            header[range.clone()].copy_from_slice(bytemuck::cast_slice(&turns.collect::<Vec<_>>()));
        }
    }
    Ok(Lowered { commands: it.commands, header, step: layout.step.clone() })
}

struct Lowering<'a> {
    graph: &'a Graph,
    bindings: &'a Bindings,
    tokens: usize,
    hardware: Hardware,
    choose: &'a mut dyn FnMut(Problem) -> Variant,
    layout: &'a Layout,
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
        self.scratch(&self.layout.values[&value])
    }

    fn step(&self) -> Result<Buffer> {
        self.scratch(&self.layout.step)
    }

    fn width(&self, value: Value) -> usize {
        self.graph.node(value).width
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

/// `ALIGNMENT`: the power of two, up to 16, that every row of these matrices starts at.
fn row_alignment<'a>(weight: Weight, matrices: impl IntoIterator<Item = &'a Buffer>) -> u32 {
    1 << matrices.into_iter().fold(weight.row_bytes() | 16, |bits, matrix| bits | matrix.offset()).trailing_zeros()
}

/// How far into its binding a matrix starts.
fn binding_offset(matrix: &Buffer) -> usize {
    matrix.offset() % BUFFER_ALIGNMENT
}
