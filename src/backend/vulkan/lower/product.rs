//! Matrix products: chooses their kernels, and packs the pieces of their weights into dispatches.

use super::{
    Lowering,
    convert::Input,
    mixture::Routing,
    pieces::{Piece, RECORD_WORDS, binding_offset, matrix_table, paired, row_alignment},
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
    error::require,
    graph::{Activation, Adjustment, Heads, Value, Weight},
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
    FillHeads {
        rotation: Option<Rotation>,
        heads: Heads,
        cache: usize,
    },
    /// Like `Store`, for up to three matrices, each with an output of its own.
    StoreSeveral,
}

/// What changes the sums before the operation.
#[derive(Clone, Copy)]
pub(super) struct Table {
    pub adjustment: Adjustment,
    pub first_column: usize,
}

impl Table {
    pub fn whole(adjustment: Adjustment) -> Self {
        Self { adjustment, first_column: 0 }
    }
}

/// All about a product but its weights.
#[derive(Clone)]
pub(super) struct Job {
    pub x: Input,
    pub operation: Operation,
    pub scale: f32,
    pub routing: Option<Routing>,
    pub table: Option<Table>,
}

impl Job {
    pub fn new(x: Input, operation: Operation) -> Self {
        Self { x, operation, scale: 1.0, routing: None, table: None }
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
            Finish::Store { weight, adjustment, outlet } => {
                let pieces = self.pieces(weight, self.value(outlet.out)?, 0);
                let job = Job { table: adjustment.map(Table::whole), ..Job::draining(x, outlet) };
                self.run(&job, weight, weight.rows, pieces.chunks(1))
            }
            Finish::Several(ref parts) => {
                let mut pieces = Vec::new();
                for &(weight, out) in parts {
                    pieces.extend(self.pieces(weight, self.value(out)?, 0));
                }
                self.run_by_format(&job(Operation::StoreSeveral), pieces)
            }
            Finish::Gate { gate, up, activation, out } => {
                let out = self.value(out)?;
                let pieces = paired(&self.pieces(gate, out.clone(), 0), &self.pieces(up, out, 0))?;
                self.run(&job(Operation::Gate(activation)), gate, 2 * gate.rows, pieces.chunks(2))
            }
            Finish::Heads { parts, rotation, heads, cache } => {
                let job = job(Operation::FillHeads { rotation, heads, cache });
                let rotate = if rotation.is_some() { ROTATE } else { 0 };
                let mut pieces = Vec::new();
                for ((weight, target), flags) in parts.into_iter().zip([rotate, rotate, 0]) {
                    let flags = if matches!(target, Target::Value(_)) { flags } else { flags | TO_CACHE };
                    pieces.extend(self.pieces(weight, self.target(target, heads, cache)?, flags));
                }
                self.run_by_format(&job, pieces)
            }
        }
    }

    /// One kernel reads one format.
    fn run_by_format(&mut self, job: &Job, mut pieces: Vec<Piece>) -> Result<()> {
        pieces.sort_by_key(|piece| piece.weight.dtype);
        for alike in pieces.chunk_by(|a, b| a.weight.dtype == b.weight.dtype) {
            let rows = alike.iter().map(|piece| piece.rows.len()).sum();
            self.run(job, alike[0].weight, rows, alike.chunks(MATRIX_SLOTS as usize))?;
        }
        Ok(())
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
            Operation::Store | Operation::StoreSeveral | Operation::Gate(_) => None,
        };
        inputs.extend([self.or_step(third)?, self.step()?]);
        let mut kernel = self
            .reading(self.finishing(shape.kernel.clone(), job, &shape), dtype)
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
            let (tiles, mut records) = matrix_table(pieces, shape.tile_pairs, gated, experts);
            let each = like.rows / experts.unwrap_or(1);
            let first_expert = routing.map_or(0, |it| it.experts.first + pieces[0].rows.start / each);
            let stacked = pieces[0].rows.len() / each;
            let mut matrices: Vec<_> = pieces.iter().map(|piece| piece.matrix.clone()).collect();
            let alignment = row_alignment(like, &matrices);
            let weight_bytes = matrices.iter().map(Buffer::len).sum::<usize>() as f64 * share_read;
            if let Some(table) = job.table {
                let first_row = routing.map_or(0, |_| pieces[0].rows.start / each);
                self.bind_table(table, first_row, &mut matrices, &mut records)?;
            }
            let parameters = parameters![slots, tiles, splits, epsilon, job.scale, first_expert, stacked, self.tokens];
            let parameters = [parameters, records].concat();
            let outputs = match routing.and_then(Routing::routes_to_write) {
                Some(routes) => vec![pieces[0].out.clone(), routes],
                None => pieces.iter().map(|piece| piece.out.clone()).collect(),
            };
            let weights: usize = pieces.iter().map(|piece| piece.rows.len() * columns).sum();
            let partials = self.scratch(&self.layout.partials)?;
            self.push(Dispatch {
                label: format!("{kernel} {rows}x{columns}{}", if routing.is_some() { " experts" } else { "" }),
                kernel: kernel.clone().with(Constant::Alignment, alignment),
                parameters: parameters.clone(),
                groups: tiles * slots.div_ceil(shape.tile_tokens) * splits,
                weight_bytes,
                matrices: matrices.clone(),
                inputs: inputs.clone(),
                outputs: if splits > 1 { vec![partials.clone()] } else { outputs.clone() },
                cost: (weights * together.max(READ_COST)) as f64 * share_read,
            });
            if splits > 1 {
                let kernel = Kernel::new("sum_splits", shape.tile_pairs as u32).with(Constant::TileTokens, 1u32);
                let kernel = self.finishing(kernel, job, &shape);
                let inputs = [&[partials], &inputs[1..]].concat();
                self.push(Dispatch { matrices, ..Dispatch::new(kernel, tiles * slots, parameters, inputs, outputs) });
            }
        }
        Ok(())
    }

    /// Makes `table`, from `first_row` on, the third matrix.
    fn bind_table(
        &self,
        table: Table,
        first_row: usize,
        matrices: &mut Vec<Buffer>,
        records: &mut [u32],
    ) -> Result<()> {
        let weight = table.adjustment.table();
        let whole = &self.bindings.weights[&weight.id][0].buffer;
        require!(whole.offset().is_multiple_of(4), "the table {weight:?} must start at a whole number");
        let skipped = first_row * weight.row_bytes() + 4 * table.first_column;
        let rest = whole.slice(skipped, whole.len() - skipped)?;
        let record = parameters![binding_offset(&rest), 0u32, 0u32, weight.columns];
        records[2 * RECORD_WORDS..][..record.len()].copy_from_slice(&record);
        matrices.resize(2, matrices[0].clone());
        matrices.push(rest);
        Ok(())
    }

    /// Sets what `finish` in product.glsl needs.
    fn finishing(&self, kernel: Kernel, job: &Job, shape: &Shape) -> Kernel {
        let kernel = kernel.with(Constant::TilePairs, shape.tile_pairs);
        let kernel = match job.table.map(|table| table.adjustment) {
            Some(Adjustment::Bias(_)) => kernel.with_extras([true, false]),
            Some(Adjustment::Gain(_)) => kernel.with_extras([false, true]),
            None => kernel,
        };
        let (number, kernel): (u32, _) = match job.operation {
            Operation::Store => (0, kernel),
            // With no flags, that is all that filling heads does.
            Operation::StoreSeveral => (3, kernel),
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
