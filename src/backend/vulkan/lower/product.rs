//! Matrix products: chooses their kernels, and packs the pieces of their weights into dispatches.

use super::{
    Lowering,
    convert::Input,
    mixture::Routing,
    pieces::{Piece, matrix_table, paired, row_alignment},
    shape::Shape,
};
use crate::{
    Result,
    backend::{
        Buffer,
        vulkan::{
            kernel::{Constant, Dispatch, Kernel, MATRIX_SLOTS, parameters},
            steps::{Finish, Outlet, Product, Rotation, Target},
            variants::Problem,
        },
    },
    graph::{Activation, Heads, Value, Weight},
};

// As in product.glsl.
const ROTATE: u32 = 1;
const TO_CACHE: u32 = 2;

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
    pub x: Input,
    pub operation: Operation,
    pub scale: f32,
    pub routing: Option<Routing>,
}

impl Job {
    pub fn new(x: Input, operation: Operation) -> Self {
        Self { x, operation, scale: 1.0, routing: None }
    }

    /// A product whose sums go straight to `outlet`.
    pub fn draining(x: Input, outlet: Outlet) -> Self {
        Self { scale: outlet.scale, ..Self::new(x, outlet.residual.map_or(Operation::Store, Operation::AddResidual)) }
    }
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, product: &Product) -> Result<()> {
        let x = self.input(product.x, product.norm)?;
        let job = |operation| Job::new(x.clone(), operation);
        match product.finish {
            Finish::Store { weight, outlet } => {
                let pieces = self.pieces(weight, self.value(outlet.out)?, 0);
                self.run(&Job::draining(x, outlet), weight, weight.rows, pieces.chunks(1))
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
        let Weight { dtype, columns, .. } = like;
        let routing = job.routing.as_ref();
        let dense = Problem::Product { dtype, rows, columns, tokens: self.tokens };
        let variant = (self.choose)(routing.map_or(dense, |routing| routing.problem(like, rows)));
        let shape = self.shape(variant);
        let splits = if routing.is_some() { 1 } else { self.splits(&shape, rows, columns) };

        let converted = self.convert(&job.x, columns, variant)?;
        let mut inputs = converted.buffers;
        let third = match job.operation {
            Operation::AddResidual(residual) => Some(residual),
            Operation::FillHeads { rotation, .. } => rotation.map(|it| it.angles),
            Operation::Store | Operation::Gate(_) => None,
        };
        inputs.extend([self.or_step(third)?, self.step()?]);
        let mut kernel = self
            .reading(self.finishing(shape.kernel.clone(), job.operation, &shape), dtype)
            .with(Constant::Columns, columns)
            .with(Constant::TileTokens, shape.tile_tokens)
            .with(Constant::VectorFormat, converted.vector_format)
            .with(Constant::Split, splits > 1);
        let mut slots = self.tokens;
        if let Some(routing) = routing {
            let routed = self.routed(kernel, routing, shape.tile_tokens)?;
            kernel = routed.kernel;
            slots = routed.slots;
            inputs.push(routed.input);
        }
        let together = routing.map_or(self.tokens, Routing::together);
        let share_read = routing.map_or(1.0, |it| (it.picks() as f64 / it.experts.total as f64).min(1.0));
        let epsilon = job.x.norm.map_or(0.0, |norm| norm.epsilon);

        for pieces in batches {
            let (gated, experts) = (matches!(job.operation, Operation::Gate(_)), routing.map(|it| it.experts.count));
            let (tiles, table) = matrix_table(pieces, shape.tile_pairs, gated, experts);
            let each = like.rows / experts.unwrap_or(1);
            let first_expert = routing.map_or(0, |it| it.experts.first + pieces[0].rows.start / each);
            let stacked = pieces[0].rows.len() / each;
            let parameters =
                [parameters![slots, tiles, splits, epsilon, job.scale, first_expert, stacked], table].concat();
            let matrices: Vec<_> = pieces.iter().map(|piece| piece.matrix.clone()).collect();
            let outputs = match routing.and_then(Routing::routes_to_write) {
                Some(routes) => vec![pieces[0].out.clone(), routes],
                None => pieces.iter().map(|piece| piece.out.clone()).collect(),
            };
            let weights: usize = pieces.iter().map(|piece| piece.rows.len() * columns).sum();
            let partials = self.scratch(&self.layout.partials)?;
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
            Operation::Gate(activation) => (2, kernel.activating(activation)),
            Operation::FillHeads { rotation, heads, cache } => {
                let kernel = self.positional(kernel).with(Constant::Ring, self.ring(heads, cache));
                (3, rotation.into_iter().fold(kernel, |kernel, rotation| self.rotating(kernel, rotation)))
            }
        };
        kernel.with(Constant::Operation, number)
    }
}
