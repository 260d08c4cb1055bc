//! Matrix products: chooses their kernels, and packs the pieces of their weights into dispatches.

use super::{
    Lowering,
    mixture::{BY_EXPERT, BY_PICK, Routing},
    pieces::{Piece, matrix_table, paired, row_alignment},
};
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, MATRIX_SLOTS, parameters},
            steps::{Finish, Outlet, Product, Rotation, Target},
            variants::{MatrixShape, Problem, Tile, Variant},
        },
    },
    graph::{Activation, Heads, Norm, Value, Weight},
};

// As in product.glsl.
const ROTATE: u32 = 1;
const TO_CACHE: u32 = 2;

/// A split must have this many units of each row to be worth its partial sums.
const FEWEST_UNITS: usize = 8;
/// Reading a weight costs about as much as this many multiply-adds.
const READ_COST: usize = 16;

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Store,
    AddResidual(Value),
    Gate(Activation),
    FillHeads { rotation: Option<Rotation>, heads: Heads, cache: usize },
}

/// All about a product but its weights.
#[derive(Clone)]
pub(super) struct Job {
    pub x: Buffer,
    pub norm: Option<Norm>,
    pub operation: Operation,
    pub scale: f32,
    pub routing: Option<Routing>,
}

impl Job {
    pub fn new(x: Buffer, norm: Option<Norm>, operation: Operation) -> Self {
        Self { x, norm, operation, scale: 1.0, routing: None }
    }
}

/// A kernel, and how it covers a product.
struct Shape {
    kernel: Kernel,
    workgroup: usize,
    tile_pairs: usize,
    tile_tokens: usize,
    /// Units in a step, if the kernel can split rows among workgroups.
    split_depth: Option<usize>,
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        let x = self.value(product.x)?;
        let job = |operation| Job::new(x.clone(), product.norm, operation);
        match product.finish {
            Finish::Store { weight, outlet: Outlet { scale, residual, out } } => {
                let job = Job { scale, ..job(residual.map_or(Operation::Store, Operation::AddResidual)) };
                self.run(&job, weight, weight.rows, self.pieces(weight, self.value(out)?, 0).chunks(1))
            }
            Finish::Gate { gate, up, activation, out } => {
                let out = self.value(out)?;
                let pieces = paired(&self.pieces(gate, out.clone(), 0), &self.pieces(up, out, 0))?;
                self.run(&job(Operation::Gate(activation)), gate, 2 * gate.rows, pieces.chunks(2))
            }
            Finish::Heads { parts, rotation, heads, cache } => {
                let job = job(Operation::FillHeads { rotation, heads, cache });
                let rotate = if rotation.is_some() { ROTATE } else { 0 };
                // One kernel reads one format.
                let mut parts: Vec<_> = parts.into_iter().zip([rotate, rotate, 0]).collect();
                parts.sort_by_key(|((weight, _), _)| weight.dtype);
                for alike in parts.chunk_by(|a, b| a.0.0.dtype == b.0.0.dtype) {
                    let mut pieces = Vec::new();
                    for &((weight, target), flags) in alike {
                        let flags = if matches!(target, Target::Value(_)) { flags } else { flags | TO_CACHE };
                        pieces.extend(self.pieces(weight, self.target(target, heads, cache)?, flags));
                    }
                    let rows = pieces.iter().map(|piece| piece.rows.len()).sum();
                    self.run(&job, alike[0].0.0, rows, pieces.chunks(MATRIX_SLOTS as usize))?;
                }
                Ok(())
            }
        }
    }

    /// The variant and the splits depend on all `rows`, so that results do not depend on the shards.
    /// Under routing they are one expert's.
    pub(super) fn run<'a>(
        &mut self,
        job: &Job,
        like: Weight,
        rows: usize,
        batches: impl Iterator<Item = &'a [Piece]>,
    ) -> Result<()> {
        let (Weight { dtype, columns, .. }, routing) = (like, job.routing.as_ref());
        let picks = routing.map_or(self.tokens, |it| it.picks);
        let together = routing.map_or(picks, |it| picks.div_ceil(it.experts.total).min(self.tokens));
        let in_all = routing.map_or(rows, |it| rows * picks.min(it.experts.total));
        let variant = (self.choose)(Problem::Product { dtype, rows: in_all, columns, tokens: together });
        let shape = self.shape(variant);
        let splits = if routing.is_some() { 1 } else { self.splits(&shape, rows, columns) };

        let (gains, vector_format) = self.gains(job.norm)?;
        let mut inputs = self.convert(variant, vec![job.x.clone(), gains], columns)?;
        let third = match job.operation {
            Operation::AddResidual(residual) => Some(residual),
            Operation::FillHeads { rotation, .. } => rotation.map(|it| it.angles),
            Operation::Store | Operation::Gate(_) => None,
        };
        inputs.extend([self.or_step(third)?, self.step()?]);
        let mut kernel = self
            .finishing(shape.kernel.clone(), job.operation, &shape)
            .reading(dtype)
            .with(Constant::Columns, columns)
            .with(Constant::TileTokens, shape.tile_tokens)
            .with(Constant::VectorFormat, vector_format)
            .with(Constant::Split, splits > 1);
        let mut slots = picks;
        if let Some(routing) = routing {
            let (mut picked, mut mode) = (routing.routes.clone(), BY_PICK);
            if shape.tile_tokens > 1 {
                ((picked, slots), mode) = (self.sorted_picks(routing, shape.tile_tokens)?, BY_EXPERT);
            }
            kernel = kernel.with(Constant::Routing, mode).with(Constant::Group, routing.picks_per_row);
            inputs.push(picked);
        }

        for pieces in batches {
            let (gated, experts) = (matches!(job.operation, Operation::Gate(_)), routing.map(|it| it.experts.count));
            let (tiles, table) = matrix_table(pieces, shape.tile_pairs, gated, experts);
            let each = like.rows / experts.unwrap_or(1);
            let first_expert = routing.map_or(0, |it| it.experts.first + pieces[0].rows.start / each);
            let (epsilon, stacked) = (job.norm.map_or(0.0, |norm| norm.epsilon), pieces[0].rows.len() / each);
            let parameters =
                [parameters![slots, tiles, splits, epsilon, job.scale, first_expert, stacked], table].concat();
            let matrices: Vec<_> = pieces.iter().map(|piece| piece.matrix.clone()).collect();
            let outputs: Vec<_> = pieces.iter().map(|piece| piece.out.clone()).collect();
            let weights: usize = pieces.iter().map(|piece| piece.rows.len() * columns).sum();
            let partials = self.scratch(&self.layout.partials)?;
            let share_read = routing.map_or(1.0, |it| (picks as f64 / it.experts.total as f64).min(1.0));
            self.push(Dispatch {
                label: format!("{kernel} {rows}x{columns}{}", if routing.is_some() { " experts" } else { "" }),
                kernel: kernel.clone().with(Constant::Alignment, row_alignment(like, &matrices)),
                parameters: parameters.clone(),
                groups: tiles * slots.div_ceil(shape.tile_tokens) * splits,
                weight_bytes: matrices.iter().map(Buffer::len).sum::<usize>() as f64 * share_read,
                matrices,
                inputs: inputs.clone(),
                outputs: if splits > 1 { vec![partials.clone()] } else { outputs.clone() },
                cost: (weights * together.max(READ_COST)) as f64 * share_read,
            });
            if splits > 1 {
                let kernel = Kernel::new("sum_splits", shape.tile_pairs as u32).with(Constant::TileTokens, 1u32);
                let (kernel, inputs) =
                    (self.finishing(kernel, job.operation, &shape), [&[partials], &inputs[1..]].concat());
                self.push(Dispatch::new(kernel, tiles * slots, parameters, inputs, outputs));
            }
        }
        Ok(())
    }

    /// Sets what `finish` in product.glsl needs.
    fn finishing(&self, kernel: Kernel, operation: Operation, shape: &Shape) -> Kernel {
        let kernel = kernel.with(Constant::TilePairs, shape.tile_pairs);
        let (number, kernel): (u32, _) = match operation {
            Operation::Store => (0, kernel),
            Operation::AddResidual(_) => (1, kernel),
            Operation::Gate(activation) => (2, kernel.with(Constant::Gelu, activation == Activation::Gelu)),
            Operation::FillHeads { rotation, heads, cache } => {
                let kernel = kernel.with(Constant::Ring, self.ring(heads, cache));
                (3, rotation.into_iter().fold(kernel, |kernel, rotation| self.rotating(kernel, rotation)))
            }
        };
        kernel.with(Constant::Operation, number)
    }

    fn shape(&self, variant: Variant) -> Shape {
        let subgroup = self.hardware.subgroup;
        let tiled = |shader, tile: Tile| {
            let kernel = Kernel::new(shader, tile.workgroup()).with(Constant::Depth, tile.depth);
            (kernel, [tile.pairs, tile.tokens], [tile.tile_pairs, tile.tile_tokens], Some(tile.depth))
        };
        let (kernel, [pairs, tokens], [tile_pairs, tile_tokens], split_depth) = match (variant, self.hardware.matrices)
        {
            (Variant::Vector { workgroup, lanes, pairs, tokens, prefetch }, _) => {
                let kernel = Kernel::new("matvec", workgroup)
                    .with(Constant::Lanes, lanes)
                    .in_subgroups(subgroup)
                    .with(Constant::Prefetch, prefetch);
                (kernel, [pairs, tokens], [workgroup / lanes * pairs, tokens], None)
            }
            (Variant::Tiled(tile), _) => tiled("matmul", tile),
            (Variant::Integer(tile), _) => tiled("matmul_integer", tile),
            (Variant::Cooperative { row_blocks, token_blocks }, Some(matrices)) => {
                let own = [row_blocks * matrices.m / 2, token_blocks * matrices.n];
                (self.cooperative("matmul_cooperative", 4, matrices), own, own.map(|size| 2 * size), Some(1))
            }
            _ => unreachable!("{variant} is no candidate for a product"),
        };
        Shape {
            workgroup: kernel.constants[&Constant::Workgroup] as usize,
            kernel: kernel.with(Constant::Pairs, pairs).with(Constant::Tokens, tokens),
            tile_pairs: tile_pairs as usize,
            tile_tokens: tile_tokens as usize,
            split_depth: split_depth.map(|depth| depth as usize),
        }
    }

    pub(super) fn cooperative(&self, shader: &'static str, subgroups: u32, shape: MatrixShape) -> Kernel {
        Kernel::new(shader, subgroups * self.hardware.widest_team())
            .in_subgroups(self.hardware.subgroup)
            .with(Constant::MatrixM, shape.m)
            .with(Constant::MatrixN, shape.n)
            .with(Constant::MatrixK, shape.k)
    }

    /// Into how many parts to cut each row, so that a narrow product still fills the device.
    fn splits(&self, shape: &Shape, rows: usize, columns: usize) -> usize {
        let Some(depth) = shape.split_depth else { return 1 };
        // Each matrix of a dispatch may end in a part of a tile.
        let tiles = rows.div_ceil(2 * shape.tile_pairs);
        let partial_bytes = 8 * self.tokens * (tiles + MATRIX_SLOTS as usize) * shape.tile_pairs;
        let invocations = tiles * self.tokens.div_ceil(shape.tile_tokens) * shape.workgroup;
        let limits = [
            self.hardware.busy_invocations() / invocations,
            columns / 32 / FEWEST_UNITS.max(depth),
            self.layout.partials.len() / partial_bytes,
        ];
        limits.into_iter().fold(8, usize::min).max(1)
    }

    /// The first two inputs of the kernel: `plain` itself, or the input in the variant's own format.
    fn convert(&mut self, variant: Variant, plain: Vec<Buffer>, columns: usize) -> Result<Vec<Buffer>> {
        let (tokens, runs) = (plain[0].len() / (4 * columns), plain[0].len() / 64);
        let ((kernel, groups), count, [first, second]) = match variant {
            Variant::Integer(_) => (self.per_item("to_bytes", runs), runs, [16 * runs, 8 * runs]),
            Variant::Cooperative { .. } => (
                self.per_row("to_halves", tokens, columns),
                tokens,
                [2 * tokens * columns.next_multiple_of(32), 4 * tokens],
            ),
            _ => return Ok(plain),
        };
        let converted = self.divide(&self.layout.converted, first, second)?;
        self.push(Dispatch::new(kernel, groups, parameters![count], plain[..1].to_vec(), converted.clone()));
        Ok(converted)
    }
}
